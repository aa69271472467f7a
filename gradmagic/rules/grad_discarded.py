from __future__ import annotations

import math
from collections.abc import Iterator

from ..graph.flow import Flow
from ..records import NOWHERE, Pass
from .base import Claim, Rule


def check(flow: Flow) -> Iterator[Claim]:
    recording = flow.recording
    idle = {step.last_pass for step in recording.steps if not step.fresh}
    by_site: dict[int, list[Pass]] = {}
    for backward in flow.passes:
        by_site.setdefault(backward.site, []).append(backward)
    for backward in flow.passes:
        if backward.used and backward.id not in idle:
            continue
        leaf = flow.leaves.get(backward.cleared_leaf)
        holders = (
            [recording.optimizers[n] for n in leaf.optimizers if n in recording.optimizers]
            if leaf
            else []
        )
        if backward.cleared_at == NOWHERE or not holders or _was_skipped(backward):
            continue
        optimizer = holders[-1]
        steps = [step for step in recording.steps if step.optimizer == optimizer.id]
        own = [step for step in steps if step.last_pass == backward.id]
        # Its gradients were applied, or it was meant for another optimizer, which got none.
        if any(step.fresh for step in own) or (backward.id in idle and not own):
            continue
        empty = own[0] if own else None
        steps_first = bool(steps) and steps[0].id < backward.id and not optimizer.useful_steps
        if (backward.used and empty is None) or steps_first:  # that is the step's fault
            continue
        name = flow.mention_optimizer(optimizer)
        later = next((step for step in steps if step.id > backward.id), None)
        call = f"`{optimizer.name or 'optimizer'}.step()`"
        siblings = by_site[backward.site]
        is_habit = (len(siblings) > 1 or not later) and not _is_exception(siblings)
        if empty is not None:
            fix = "clear the gradients before backward, or after the step"
        elif later is not None:
            fix = f"to accumulate, clear the gradients only after {call}"
        else:
            fix = f"call {call} after backward"
        yield Claim(
            # One pass on its own may be a warm-up, a trial run or a batch that is skipped.
            "error" if empty else "warning" if is_habit else "note",
            f"the gradients of a backward pass are cleared before {name} has applied them",
            (backward.cleared_at, "throws them away"),
            fix,
            backward,
            before=[(backward.site, f"computes them{flow.when(backward)}")],
            after=[(later.site, "has nothing to apply" if empty else "applies only later ones")]
            if later
            else [],
            nodes=backward.roots,
            also_explains=[("optimizer", optimizer.id)],
        )


def _is_exception(passes: list[Pass]) -> bool:
    """Whether this line's passes are, as a rule and up to the end, each one applied."""
    in_a_row = any(
        first.used and second.used and third.used and third.repeat == first.repeat + 2
        for first, second, third in zip(passes, passes[1:], passes[2:], strict=False)
    )
    return in_a_row and sum(not each.used for each in passes[-4:]) < 2


def _was_skipped(backward: Pass) -> bool:
    """GradScaler, and careful loops, drop a pass that has overflowed."""
    return backward.failed or not all(map(math.isfinite, backward.leaves.values()))


RULE = Rule(
    "grad-discarded",
    "An optimizer's gradients are cleared, and nothing used that pass.",
    """
    A backward pass filled the gradients of an optimizer's parameters, and they were cleared before
    any step or any read of that pass. Either `zero_grad` stands between `backward` and `step`, or
    it runs for every micro-batch of an accumulation, or `step` is missing.

    Leftovers of a pass that another optimizer has used, as in a GAN, are not reported. Neither is a
    pass with NaN or inf gradients, which GradScaler skips. A batch that is skipped now and then
    is a note.
    """,
    bad="""
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(8, 3)).square().mean().backward()
    optimizer.zero_grad()
    optimizer.step()
    """,
    good="""
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(8, 3)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    """,
    check=check,
)
