from __future__ import annotations

from collections.abc import Iterator

from ..graph import trails
from ..graph.flow import Flow, count
from ..records import Leaf, Pass
from .base import Claim, Rule, meant_to_learn

_ORDERS = 6
_TINY = 1e-6


def check(flow: Flow) -> Iterator[Claim]:
    tiny = [leaf for leaf in meant_to_learn(flow) if 0 < leaf.peak < _TINY]
    found: dict[int, tuple[Pass, trails.Change, list[Leaf]]] = {}
    for leaf in sorted(tiny, key=lambda each: each.peak)[:24]:
        backward = flow.pass_by_id.get(leaf.last_pass)
        state = trails.state_in(flow, backward, leaf) if backward else None
        # A loss that is nearly zero has nothing left to teach.
        if backward is None or state is None or leaf.peak > _TINY * abs(backward.loss or 1):
            continue
        trail = trails.main_trail(flow, backward, state)
        change = trails.change_along(backward, trail, growing=False)
        if change is not None and change.orders <= -_ORDERS and state.size:
            found.setdefault(backward.site, (backward, change, []))[2].append(leaf)
    for backward, change, leaves in found.values():
        culprit = change.culprit
        below = change.trail[change.trail.index(culprit) - 1]
        in_one_op = change.repeats == 1 and change.culprit_orders < 0.8 * change.orders
        if in_one_op and trails.may_recover(flow, backward, culprit, below):
            continue  # a small learned factor, as in LayerScale
        weighted = in_one_op and trails.is_linear(flow, culprit)
        times = f" over {count(change.repeats, 'use')}" * (change.repeats > 1)
        yield Claim(
            "note" if weighted else "warning",
            f"the gradient of {flow.mention_all(leaves)} is too small to learn from: it shrinks by "
            f"{-change.orders:.0f} orders of magnitude on the way, most of all in `{culprit.op}`",
            (
                culprit.site,
                f"{culprit.op} takes {-max(change.culprit_orders, change.orders):.0f} of "
                f"them{times}",
            ),
            _fix(culprit.op, in_one_op),
            culprit,
            after=[(backward.site, "the backward pass")],
            evidence=[f"its norm falls from {change.start:.3g} to {change.end:.3g}"],
            nodes=[value.id for value in change.trail],
            about=[("leaf", leaf.id) for leaf in leaves],
        )


def _fix(op: str, in_one_op: bool) -> str:
    if in_one_op and op in ("sigmoid", "tanh", "softmax"):
        return (
            f"`{op}` is saturated: scale its inputs down, or give the logits to a loss that takes "
            "them"
        )
    if in_one_op:
        return "check the scale of this op's inputs and factors"
    return (
        "add residual connections or normalisation, use ReLU-like activations, or initialise for "
        "a gain near 1"
    )


RULE = Rule(
    "vanishing-grad",
    "The gradient shrinks by many orders of magnitude.",
    """
    A trainable tensor's gradient has a norm below 1e-6 in every pass, also relative to the loss,
    and has lost at least six orders of magnitude on its way. The line that loses most of them is
    shown.

    Not reported: a loss that has converged, terms that cancel, early time steps of a recurrence
    whose weights still learn, and a small learned factor such as LayerScale's.
    """,
    bad="""
    model = nn.Sequential(*[nn.Sequential(nn.Linear(8, 8), nn.Sigmoid()) for _ in range(12)])
    model(torch.randn(4, 8)).square().mean().backward()
    """,
    good="""
    layers, h = nn.ModuleList(nn.Linear(8, 8) for _ in range(12)), torch.randn(4, 8)
    for layer in layers:
        h = h + layer(h).sigmoid()
    h.square().mean().backward()
    """,
    check=check,
)
