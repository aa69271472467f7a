from __future__ import annotations

from collections.abc import Iterator

from ..graph.flow import Flow, carries, number
from ..records import GRADIENT, Leaf, Pass, Severity, Value
from .base import Claim, Line, Rule

_ALREADY = {
    "step": "which the optimizer has already applied",
    "update": "which has already been applied",
    "read": "which has already been read",
    "other step": "which was meant for another optimizer",
    "nothing": "of the same loss",
    "inherited": "from before this trace",
}


def check(flow: Flow) -> Iterator[Claim]:
    seen = set()
    for backward in flow.passes:
        groups: dict[tuple[Severity, str], list[Leaf]] = {}
        for leaf in flow.known_leaves(backward.carried):
            history = backward.carried[leaf.id]
            key = (backward.site, leaf.id, history, backward.uses.get(leaf.id))
            if key not in seen and (severity := _judge(flow, backward, leaf, history)):
                groups.setdefault((severity, history), []).append(leaf)
            seen.add(key)
        for (severity, history), leaves in groups.items():
            yield _claim(flow, backward, leaves, severity, history)


def _judge(flow: Flow, backward: Pass, leaf: Leaf, history: str) -> Severity | None:
    """Adding up is a fault once the first gradient has done its job and the sum is then used."""
    use, earlier = (
        backward.uses.get(leaf.id),
        flow.pass_by_id.get(backward.carried_from.get(leaf.id, 0)),
    )
    applied = use in ("step", "update")
    if history == "update" and use == "step":
        return "note"  # adversarial training nudges the weights, and adds a pass on purpose
    if history in ("step", "update"):
        return "error" if applied else None
    if history == "inherited":
        return "note" if use or not leaf.optimizers else None
    if earlier is None:
        return None
    if history == "other step":
        if not applied or flow.location(earlier.site) == flow.location(backward.site):
            return None
        return "warning" if _only_passed_through(flow, earlier, leaf) else "note"
    if history == "nothing":
        return "note" if earlier.roots == backward.roots else None
    if leaf.optimizers:  # reading during accumulation is logging
        return None
    reused = any(
        value.op == GRADIENT and earlier.id < value.id
        for value in flow.known(flow.upstream(backward.roots))
    )
    return "warning" if reused else "note" if use else None


def _only_passed_through(flow: Flow, earlier: Pass, leaf: Leaf) -> bool:
    """Whether the leaf lay between that loss and what it trained, as a discriminator does."""
    trained = flow.known_leaves(each for each, use in earlier.uses.items() if use == "step")

    def within(source: Value, result: Value) -> bool:
        return carries(source, result) and result.id in earlier.grads

    after_trained = flow.downstream(flow.states(trained), within)
    uses = [
        v
        for state in flow.known(flow.states([leaf]))
        for v in flow.consumers(state)
        if v.id in earlier.grads
    ]
    return any(each.id in after_trained for each in uses) and not any(
        v.id in flow.downstream([u.id for u in uses], within)
        for state in flow.known(flow.states(trained[:4]))
        for v in flow.consumers(state)
    )


def _claim(
    flow: Flow, backward: Pass, leaves: list[Leaf], severity: Severity, history: str
) -> Claim:
    leaf = leaves[0]
    earlier = flow.pass_by_id.get(backward.carried_from.get(leaf.id, 0))
    story: list[Line] = [(earlier.site, "fills .grad")] if earlier else []
    if history in ("step", "update"):
        story.append((leaf.update_site, "applies it; nothing clears it afterwards"))
    name = flow.name(leaf) or "w"
    optimizer = next(
        (flow.recording.optimizers[n] for n in leaf.optimizers if n in flow.recording.optimizers),
        None,
    )
    fix = f"set `{name}.grad = None` before this backward"
    if optimizer is not None:
        fix = f"call `{optimizer.name or 'optimizer'}.zero_grad()` before this backward"
    elif history != "update":
        fix += (
            f", or take gradients with `torch.autograd.grad(loss, {name})`, which adds nothing up"
        )
    own = backward.leaves[leaf.id]
    evidence = f"this pass alone gives {flow.mention(leaf)} a gradient of norm {number(own)}"
    if earlier is not None and leaf.id in earlier.leaves:
        evidence += f"; the one before gave {number(earlier.leaves[leaf.id])}"
    return Claim(
        severity,
        f"the gradient of {flow.mention_all(leaves)} is added to an old one, {_ALREADY[history]}",
        (backward.site, f"adds to .grad{flow.when(backward)}"),
        fix,
        backward,
        before=story,
        evidence=[evidence],
        nodes=[leaf.value, *backward.roots],
        about=[("sum", each.id) for each in leaves],
    )


RULE = Rule(
    "stale-grad",
    "An earlier gradient is added in by mistake.",
    """
    `backward` adds to `.grad`. That is a fault when the old gradient has already been applied and
    the sum is applied again, when it belongs to another optimizer's loss, or when it has gone into
    the new loss as data.

    Several passes before one step are gradient accumulation, and are not reported. A sum that is
    only read, or that began before the trace, may be deliberate and is a note.
    """,
    bad="""
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.randn(3, 8, 3):
        model(batch).square().mean().backward()
        optimizer.step()
    """,
    good="""
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.randn(3, 8, 3):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    """,
    check=check,
)
