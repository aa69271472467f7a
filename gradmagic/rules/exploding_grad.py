from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise

from ..graph import trails
from ..graph.flow import Flow, count
from ..records import Point
from .base import Claim, Rule

_ORDERS = 6
_HUGE = 1e6


def check(flow: Flow) -> Iterator[Claim]:
    if not any(leaf.peak > _HUGE for leaf in flow.leaves.values()):
        return
    over_steps = list(_over_steps(flow))
    yield from over_steps or _along_the_graph(flow)


def _along_the_graph(flow: Flow) -> Iterator[Claim]:
    done = set()
    for backward in flow.passes:
        huge = [
            x
            for x in flow.known_leaves(backward.leaves)
            if _HUGE < backward.leaves[x.id] < math.inf
        ]
        if not huge or backward.site in done or backward.scaled:
            continue
        done.add(backward.site)
        largest = max(huge, key=lambda leaf: backward.leaves[leaf.id])
        state = trails.state_in(flow, backward, largest)
        trail = trails.main_trail(flow, backward, state) if state else []
        change = trails.change_along(backward, trail, growing=True)
        if change is None or change.orders < _ORDERS:
            continue
        culprit = change.culprit
        # If the loss itself is that large, its data is merely not normalised.
        just_scale = (
            change.repeats < 3
            and abs(backward.loss or 0) > change.end / 1e3
            and culprit.op not in _SINGULAR
        )
        times = f" over {count(change.repeats, 'use')}" * (change.repeats > 1)
        yield Claim(
            "note" if just_scale else "warning",
            f"the gradient of {flow.mention_all(huge)} explodes{flow.when(backward)}: it grows by "
            f"{change.orders:.0f} orders of magnitude on the way, most of all in `{culprit.op}`",
            (
                culprit.site,
                f"{culprit.op} adds {min(change.culprit_orders, change.orders):.0f} of them{times}",
            ),
            "initialise for a gain near 1, add a squashing activation or normalisation, and clip "
            "with `clip_grad_norm_`"
            if change.repeats > 1
            else "normalise this op's inputs, and keep divisors away from zero",
            culprit,
            after=[(backward.site, "the backward pass")],
            evidence=[f"its norm rises from {change.start:.3g} to {change.end:.3g}"],
            nodes=[value.id for value in change.trail],
            also_explains=["nonfinite"] * (not just_scale),
        )


_SINGULAR = ("div", "truediv", "rdiv", "exp", "log", "reciprocal", "normalize", "sqrt", "rsqrt")


def _over_steps(flow: Flow) -> Iterator[Claim]:
    """Each update overshoots, so the next gradient is larger still."""
    by_site: dict[int, list[Point]] = {}
    for point in flow.recording.series:
        by_site.setdefault(point.site, []).append(point)
    for site, points in by_site.items():
        broken = next((n for n, p in enumerate(points) if not math.isfinite(p.norm)), len(points))
        finite = [point for point in points[:broken] if point.norm > 0]
        if len(finite) < 3 or any(p.scaled for p in flow.passes if p.site == site):
            continue
        first, last = finite[0], finite[-1]
        rising = sum(b.norm > a.norm for a, b in pairwise(finite[-4:])) >= 2
        updated = [leaf for leaf in flow.known_leaves(last.leaves) if leaf.updated]
        if not (updated and rising and last.norm > max(_HUGE, 10**_ORDERS * first.norm)):
            continue
        start = next(point for point in finite if point.norm > 100 * first.norm)
        step = next((s for s in flow.recording.steps if s.site == updated[0].update_site), None)
        rate = f" from {step.rate:g}" if step and step.rate else ""
        ending = (
            f", and is NaN or inf from iteration {points[broken].repeat:,}"
            if points[broken:]
            else ""
        )
        yield Claim(
            "error" if ending else "warning",
            "training diverges: the gradient grows with each update from iteration "
            f"{start.repeat:,} on{ending}",
            (updated[0].update_site, "overshoots"),
            f"lower the learning rate{rate}, normalise the inputs, or clip with `clip_grad_norm_`",
            next((p for p in flow.passes if p.site == site), flow.passes[0]),
            before=[(site, "the backward pass")],
            evidence=[
                f"its norm is {first.norm:.3g} in iteration {first.repeat:,} and {last.norm:.3g} "
                f"in iteration {last.repeat:,}"
            ],
            nodes=[leaf.value for leaf in updated],
            also_explains=["nonfinite"],
            unless_explained=[("sum", leaf.id) for leaf in updated],
        )


RULE = Rule(
    "exploding-grad",
    "The gradient grows by many orders of magnitude.",
    """
    A gradient has a norm above 1e6, and has gained at least six orders of magnitude. If it gains
    them within one pass, the line that adds most of them is shown. If it gains them from step to
    step, the update is shown: the learning rate is too high for this loss. A NaN that follows is an
    effect, and is not reported again.
    """,
    bad="""
    weight, h = nn.Parameter(2 * torch.eye(4)), torch.randn(4)
    for _ in range(30):
        h = h @ weight
    h.sum().backward()
    """,
    good="""
    weight, h = nn.Parameter(torch.eye(4)), torch.randn(4)
    for _ in range(30):
        h = torch.tanh(h @ weight)
    h.sum().backward()
    """,
    check=check,
)
