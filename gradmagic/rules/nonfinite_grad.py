from __future__ import annotations

import math
from collections.abc import Iterator

from ..graph import trails
from ..graph.flow import Flow, how_many
from ..records import NOWHERE, Pass, Value
from .base import Claim, Rule, gets

_ADVICE = {
    "sqrt rsqrt pow norm std var dist cdist hypot": (
        "its slope is infinite at zero: add a small epsilon inside, as in `(x + 1e-8).sqrt()`"
    ),
    "acos asin atanh arccos arcsin": (
        "its slope is infinite at ±1: clamp to `(-1 + 1e-6, 1 - 1e-6)`"
    ),
    "linalg_svd svd linalg_eigh linalg_eig": (
        "its backward divides by differences of singular values or eigenvalues: break the ties "
        "with a little noise, or use `svdvals` or `eigvalsh`"
    ),
    "atan2 angle": "its slope is undefined at the origin: add a small epsilon to one argument",
}
_MASKED = (
    "`where` and masks do not protect backward, as 0 × inf is NaN: make the input safe before this "
    "op, with `clamp` or an inner `where`"
)


def check(flow: Flow) -> Iterator[Claim]:
    for backward in flow.passes:
        if not backward.failed and all(map(math.isfinite, backward.leaves.values())):
            continue
        bad = [
            leaf
            for leaf in flow.known_leaves(backward.leaves)
            if not math.isfinite(backward.leaves[leaf.id])
        ]
        failure = next(
            (f for f in flow.failures("returned nan values") if f.backward == backward.id), None
        )
        if not bad and failure is None:
            continue
        if any(root.nans or root.infs for root in flow.known(backward.roots)):
            if backward.scaled:
                continue
            return
        state = next(filter(None, (trails.state_in(flow, backward, leaf) for leaf in bad)), None)
        trail = (
            trails.poisoning_trail(flow, backward, state)
            if state
            else flow.known([backward.failed_at])
        )
        dropped = backward.cleared_at != NOWHERE and set(backward.uses.values()) <= {"read"}
        if not trail or ((backward.scaled or dropped) and _is_overflow(flow, backward, trail[-1])):
            continue
        origin = trail[-1]
        subject = (
            f"{flow.mention_all(bad)} {gets(bad)} a NaN or inf gradient"
            if bad
            else "a gradient is NaN"
        )
        yield _claim(flow, backward, trail, subject, origin)
        return


def _is_overflow(flow: Flow, backward: Pass, origin: Value) -> bool:
    """A loss scaler raises its factor until half precision overflows, and then skips that step."""
    is_half = any(value.dtype == "float16" for value in (origin, *flow.inputs(origin)))
    return is_half or backward.grads.get(origin.id, 0) > 1e20 or origin.id not in backward.births


def _claim(flow: Flow, backward: Pass, trail: list[Value], subject: str, origin: Value) -> Claim:
    hidden = [origin] if origin.nans or origin.infs else flow.nonfinite_inputs(origin)
    evidence, before = backward.births.get(origin.id, ""), []
    fix = next((f for ops, f in _ADVICE.items() if origin.op.rstrip("_") in ops.split()), "")
    if any(value.dtype == "float16" for value in flow.inputs(origin)) and not fix:
        fix = "float16 overflows at 65504: use `torch.amp.GradScaler`, or bfloat16"
    if hidden:
        fix, born = _MASKED, trails.nonfinite_trail(flow, hidden[0])[0]
        before = [(born.site, "a NaN or inf that the loss masks out")]
        amount = how_many(hidden[0].nans + hidden[0].infs)
        evidence = evidence or f"{amount} of its values are already NaN or inf in forward"
    failure = next(
        (f for f in flow.failures("returned nan values") if f.backward == backward.id), None
    )
    return Claim(
        "error",
        f"{subject}{flow.when(backward)}, although the loss is finite: it is born in the backward "
        f"of `{origin.op}`",
        (origin.site, "its backward gives NaN or inf"),
        fix or "keep its inputs away from where its slope is infinite",
        backward,
        before=before,
        after=[(backward.site, "spreads it to the leaves")],
        evidence=[evidence],
        nodes=[v.id for v in trail + trails.main_trail(flow, backward, origin)],
        failure=failure,
        unless_explained=["nonfinite"],
    )


RULE = Rule(
    "nonfinite-grad",
    "A NaN or inf is born in backward and reaches a leaf.",
    """
    The loss is finite, but one op has an infinite slope at its input: `sqrt` or `std` at zero,
    `acos` at ±1, `svd` with equal singular values. `torch.where` does not help if it comes after
    the op, because the branch that is not taken still gives 0 × inf. The op's line in forward is
    shown.

    Overflows under GradScaler, or a scaler of your own that drops the pass, are not reported.
    """,
    bad="""
    gap = torch.tensor([0.0, 2.0], requires_grad=True)
    gap.square().sqrt().sum().backward()
    """,
    good="""
    gap = torch.tensor([0.0, 2.0], requires_grad=True)
    (gap.square() + 1e-8).sqrt().sum().backward()
    """,
    check=check,
)
