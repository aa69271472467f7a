from __future__ import annotations

from collections.abc import Iterator

from ..graph import cuts
from ..graph.flow import Flow
from ..records import NOWHERE, Leaf, Optimizer, Severity, Step
from .base import Claim, Line, Rule, gets, verb


def check(flow: Flow) -> Iterator[Claim]:
    recording, done = flow.recording, set()
    for step in recording.steps:
        backward, optimizer = (
            flow.pass_by_id.get(step.last_pass),
            recording.optimizers.get(step.optimizer),
        )
        if backward is None or optimizer is None or (optimizer.id, backward.site) in done:
            continue
        done.add((optimizer.id, backward.site))
        missed = [
            leaf for leaf in flow.known_leaves(backward.leaves)
            if not leaf.updated and not leaf.applied and (leaf.parameter or not optimizer.useful_steps)
        ]  # fmt: skip
        groups: dict[tuple[Severity, str, str], list[Leaf]] = {}
        for leaf in missed:
            if verdict := _judge(flow, leaf, optimizer):
                groups.setdefault(verdict, []).append(leaf)
        for verdict, leaves in groups.items():
            yield _claim(flow, leaves, optimizer, step, *verdict)


def _judge(flow: Flow, leaf: Leaf, optimizer: Optimizer) -> tuple[Severity, str, str] | None:
    """How sure it is that the leaf was meant to train, why it is missed, and what to do."""
    held = flow.known_leaves(optimizer.leaves)
    orphans = [each for each in held if cuts.is_starved(each) and each.first_use == NOWHERE]
    if leaf.optimizers:
        other = flow.recording.optimizers.get(leaf.optimizers[-1])
        if other is None or other.steps or leaf.cleared_at == NOWHERE or leaf.passes < 2:
            return None
        return "note", f"{flow.mention_optimizer(other)} never steps", "call its `step()` too"
    if leaf.unregistered and not leaf.owned:
        return (
            "error",
            "a plain list or dict hides {them} from `parameters()`",
            "use `nn.ModuleList`, `nn.ModuleDict` or `nn.ParameterList`",
        )
    if leaf.parameter and not leaf.names and not leaf.owned:
        converted = [
            v for state in flow.known(flow.states([leaf])) for v in flow.consumers(state) if v.names
        ]
        if (
            converted
            and len(flow.consumers(flow.values[leaf.value])) == 1
            and leaf.passes >= leaf.summed > 0
            and converted[0].step == 0
        ):
            return (
                "error",
                f"only the result of an op on it, {flow.mention(converted[0])}, was kept",
                "convert first and wrap last: `nn.Parameter(t.to(...))`",
            )
    if not optimizer.useful_steps and len(orphans) == len(held):
        return (
            "error",
            "{optimizer} holds other tensors, which this loss does not use",
            "build the optimizer from the parameters of the model that you run, after any copy or replacement",
        )
    if not leaf.parameter:
        return None
    made_at = flow.site(leaf.site)
    if leaf.site != NOWHERE and made_at.scope == "forward" and leaf.id > optimizer.id:
        return (
            "error",
            "forward creates {them} anew, after the optimizer was built",
            "create parameters in `__init__`",
        )
    shapes = {flow.values[each.value].shape[1:] for each in orphans if not each.owned}
    if leaf.owned and (
        shapes
        or (leaf.site != NOWHERE and leaf.id > optimizer.id and _shares_a_model(flow, leaf, held))
    ):
        return (
            "error",
            "{they} joined the model after {optimizer} was built",
            "build the optimizer after the model is complete, or call `add_param_group`",
        )
    if leaf.wanted:
        return None
    if not leaf.owned and leaf.names:
        return "warning", "no optimizer holds {them}", "add {them} to the optimizer's parameters"
    return (
        "note",
        "no optimizer holds {them}",
        "add {them} to the optimizer, or save the work with `requires_grad_(False)`",
    )


def _shares_a_model(flow: Flow, leaf: Leaf, held: list[Leaf]) -> bool:
    return cuts.owner(flow, leaf) in {cuts.owner(flow, each) for each in held}


def _claim(
    flow: Flow,
    leaves: list[Leaf],
    optimizer: Optimizer,
    step: Step,
    severity: Severity,
    reason: str,
    fix: str,
) -> Claim:
    words = {
        "{them}": verb(leaves, "it", "them"),
        "{they}": verb(leaves, "it", "they"),
        "{optimizer}": flow.mention_optimizer(optimizer),
    }
    for blank, word in words.items():
        reason, fix = reason.replace(blank, word), fix.replace(blank, word)
    leaf = leaves[0]
    lines: list[Line] = [
        (leaf.site, "made here"),
        (optimizer.site, "the optimizer is built here"),
        (step.site, f"does not update {words['{them}']}"),
    ]
    if "holds" in reason and optimizer.site != NOWHERE and not leaf.id > optimizer.id:
        lines[:2] = lines[1::-1]
    known = [line for line in lines if line[0] != NOWHERE]
    orphans = [
        x
        for x in flow.known_leaves(optimizer.leaves)
        if cuts.is_starved(x) and x.first_use == NOWHERE
    ]
    return Claim(
        severity,
        f"{flow.mention_all(leaves)} {gets(leaves)} a gradient that is never applied: {reason}",
        known[0], fix, step, after=known[1:], nodes=[each.value for each in leaves],
        about=[("unheld", each.id) for each in leaves] + [("pass", step.last_pass)] * (not optimizer.useful_steps) if severity != "error" or optimizer.useful_steps else [("pass", step.last_pass)],
        also_explains=[("optimizer", optimizer.id), *(("leaf", each.id) for each in orphans)] * (severity == "error"),
    )  # fmt: skip


RULE = Rule(
    "optimizer-mismatch",
    "The optimizer does not hold the parameters that get the gradients.",
    """
    The gradient is there, and nothing applies it. An optimizer keeps the tensors that it was given,
    so it misses layers in a plain list, a layer that is replaced or added later, parameters made in
    `forward`, a copy of the model, and `nn.Parameter(t).to(device)`, which is no parameter.

    Training only a part of a model may be deliberate, and is a note. Inputs that require grad are
    not reported.
    """,
    bad="""
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model[1] = nn.Linear(4, 1)
    model(torch.randn(8, 3)).square().mean().backward()
    optimizer.step()
    """,
    good="""
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    model[1] = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(8, 3)).square().mean().backward()
    optimizer.step()
    """,
    check=check,
)
