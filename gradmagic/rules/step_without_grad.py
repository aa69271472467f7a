from __future__ import annotations

from collections.abc import Iterator

from ..graph.flow import Flow, count
from .base import Claim, Rule


def check(flow: Flow) -> Iterator[Claim]:
    recording = flow.recording
    for optimizer in recording.optimizers.values():
        steps = [step for step in recording.steps if step.optimizer == optimizer.id]
        step = next((each for each in steps if not each.fresh), None)
        if step is None:
            continue
        name = flow.mention_optimizer(optimizer)
        following = flow.pass_after(step.id)
        reaches = following is not None and not set(optimizer.leaves).isdisjoint(following.leaves)
        earlier = flow.pass_by_id.get(step.last_pass)
        # Backward has stopped for good: several steps up to the end follow the same pass.
        ended = earlier is not None and following is None and steps[-1].id > step.id
        stalled = ended and any(x.fresh and x.last_pass == step.last_pass for x in steps)
        if len(step.missing) < len(optimizer.leaves):
            reason, fix = (
                "it applies the same gradients a second time",
                "call `backward()` before each step",
            )
        elif reaches and following is not None and following.kind == "backward":
            reason, fix = "backward comes after it", "call `backward()` first, then `step()`"
        elif earlier is not None and earlier.kind == "grad":
            reason, fix = (
                "`autograd.grad` returns gradients and leaves `.grad` alone",
                "call `backward()`, or assign the results to `.grad`",
            )
        elif stalled:
            reason, fix = (
                f"the last backward pass ran{flow.when(earlier) or ' before an earlier step'}",
                "call `loss.backward()` before each step",
            )
        elif earlier is None:
            reason, fix = (
                "no backward pass ran before it",
                "call `loss.backward()` before the step, or inside the closure",
            )
        else:
            reason, fix = (
                "the backward pass reached none of its parameters",
                "check that the loss is computed from them",
            )
        idle = optimizer.steps - optimizer.useful_steps
        held = [
            ("leaf", leaf)
            for leaf in optimizer.leaves
            if flow.leaves.get(leaf) and flow.leaves[leaf].requires_grad
        ]
        yield Claim(
            # An expert's optimizer may idle, and a scheduler's warm-up may take an empty step.
            "warning" if stalled else "note" if optimizer.useful_steps else "error",
            f"{name} has no new gradient to apply: {reason}",
            (step.site, "has nothing new to apply"),
            fix,
            step,
            after=[(following.site, "computes the gradients too late")]
            if reaches and following
            else [],
            evidence=[f"in {idle:,} of {count(optimizer.steps, 'step')}"] * (optimizer.steps > 1),
            about=[("optimizer", optimizer.id)],
            unless_explained=held or [("leaf", leaf) for leaf in optimizer.leaves],
        )


RULE = Rule(
    "step-without-grad",
    "step() has nothing to apply.",
    """
    Every parameter of the optimizer has no gradient, so the step changes nothing and raises no
    error. `backward()` is missing, comes after the step, or is missing from an LBFGS closure.

    If other steps of the same optimizer do have gradients, this is a note, unless backward has
    stopped for good.
    """,
    bad="""
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loss = model(torch.randn(8, 3)).square().mean()
    optimizer.step()
    """,
    good="""
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loss = model(torch.randn(8, 3)).square().mean()
    loss.backward()
    optimizer.step()
    """,
    check=check,
)
