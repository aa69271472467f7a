"""Follows a gradient's size along the graph, to where it turns zero, NaN, tiny or huge."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from ..records import EXISTING, GIVEN, Leaf, Pass, Value
from .flow import Flow, carries


def feeders(flow: Flow, backward: Pass, value: Value) -> list[tuple[Value, float]]:
    """The results that sent gradient back to this value in the pass, with their own norms."""
    return [
        (each, backward.grads[each.id])
        for each in flow.consumers(value)
        if each.id in backward.grads and carries(value, each)
    ]


def state_in(flow: Flow, backward: Pass, leaf: Leaf) -> Value | None:
    """The leaf as it was when it went into the pass's loss."""
    states = flow.known(sorted(flow.states([leaf]), reverse=True))
    return next((state for state in states if feeders(flow, backward, state)), None)


def main_trail(flow: Flow, backward: Pass, start: Value) -> list[Value]:
    """From a value to the loss, always by the result with the largest gradient."""
    trail = [start]
    while options := feeders(flow, backward, trail[-1]):
        trail.append(max(options, key=lambda each: _magnitude(each[1]))[0])
    return trail


def _magnitude(norm: float) -> float:
    return math.inf if math.isnan(norm) else norm


def zeroing_trail(flow: Flow, backward: Pass, start: Value) -> list[Value]:
    """From a value with a zero gradient to the op that took a real gradient and gave none back."""

    def follow(source: Value, result: Value) -> bool:
        is_zero = source is start or backward.grads.get(source.id) == 0
        return is_zero and result.id in backward.grads and carries(source, result)

    reached = flow.downstream([start.id], follow)
    killer = next((n for n in reached if n != start.id and backward.grads[n] > 0), 0)
    return flow.known(flow.path(reached, killer)[::-1])


def poisoning_trail(flow: Flow, backward: Pass, start: Value) -> list[Value]:
    """From a value with a NaN or inf gradient to the op whose backward step made it."""

    def follow(source: Value, result: Value) -> bool:
        is_bad = source is start or not math.isfinite(backward.grads.get(source.id, 0))
        return is_bad and result.id in backward.grads and carries(source, result)

    reached = flow.downstream([start.id], follow)
    clean = [n for n in reached if n != start.id and math.isfinite(backward.grads[n])]
    seen = [n for n in clean if n in backward.births]
    # Only steps with a singular slope are looked into: else take the last one, which ran first.
    suspects = [n for n in clean if flow.values[n].op not in _NEVER_POISON] or clean
    return flow.known(flow.path(reached, max(seen or suspects, default=0))[::-1])


_NEVER_POISON = ("add", "sub", "sum", "mean", "where", "cat", "stack", "getitem", "view", "reshape")


def nonfinite_trail(flow: Flow, end: Value) -> list[Value]:
    """From where a forward NaN or inf was born to this value."""
    trail = [end]
    while True:
        here = trail[-1]
        inputs = flow.nonfinite_inputs(here)
        bad = [v for v in inputs if v.nans] if here.nans else []
        bad = bad or [v for v in inputs if v.infs]
        if not bad:
            break
        trail.append(min(bad, key=lambda value: value.id))
    trail.reverse()
    # An inf that the user put there is a mask. The fault is the op that made a NaN of it.
    origin = trail[0]
    if not origin.nans and (origin.evidence == GIVEN or origin.op == EXISTING) and end.nans:
        return trail[next(n for n, value in enumerate(trail) if value.nans) :]
    return trail


@dataclass
class Change:
    """How the gradient's norm changes along a trail, and the line that does most of it."""

    trail: list[Value]
    orders: float  # of magnitude; negative if it shrinks towards the leaf
    culprit: Value
    culprit_orders: float
    repeats: int
    start: float
    end: float


def change_along(backward: Pass, trail: list[Value], growing: bool) -> Change | None:
    """Between the trail's first non-leaf and the extreme norm on the way to the loss."""
    sized = [(v, backward.grads[v.id]) for v in trail if 0 < backward.grads.get(v.id, 0) < math.inf]
    if len(sized) < 2:
        return None
    pick = min if growing else max
    sized = sized[: pick(range(len(sized)), key=lambda n: sized[n][1]) + 1]
    by_line: dict[int, list[tuple[float, Value]]] = defaultdict(list)
    for (_, below), (value, above) in pairwise(sized):
        by_line[value.site].append((math.log10(below) - math.log10(above), value))
    if not by_line:
        return None
    sign = 1 if growing else -1
    steps = max(by_line.values(), key=lambda each: sign * sum(orders for orders, _ in each))
    by_op: dict[str, float] = defaultdict(float)
    for orders, value in steps:
        by_op[value.op] += sign * orders
    op = max(by_op, key=lambda each: by_op[each])
    own = [(sign * orders, value) for orders, value in steps if value.op == op]
    start, end = sized[-1][1], sized[0][1]
    return Change(
        [value for value, _ in sized], math.log10(end) - math.log10(start),
        max(own, key=lambda each: each[0])[1], sign * by_op[op], len(own), start, end,
    )  # fmt: skip


_SUMS = frozenset(["add", "sub", "rsub", "radd", "neg", "sum", "mean", "stack", "cat", "iadd"])
_SHAPES = frozenset(
    ["view", "reshape", "squeeze", "unsqueeze", "flatten", "to", "float", "double", "clone", "cpu"]
)


def is_linear(flow: Flow, value: Value) -> bool:
    """Whether the op only adds up, reshapes or scales what it is given."""
    op = value.op.rstrip("_")
    if op in ("mul", "div", "truediv", "rmul"):
        return sum(each.requires_grad for each in flow.inputs(value)) <= 1
    return op in _SUMS or op in _SHAPES


def terms(flow: Flow, root: Value) -> list[tuple[Value, Value]]:
    """What the loss is a sum of, each with the addition that takes it in."""
    found, stack, seen = [], [root], {root.id}
    while stack:
        value = stack.pop()
        adds = value.op.rstrip("_") in _SUMS
        for each in flow.inputs(value):
            if each.id in seen:
                continue
            seen.add(each.id)
            if each.requires_grad and not each.leaf and is_linear(flow, each):
                stack.append(each)
            elif adds:
                found.append((each, value))
    return found if is_linear(flow, root) else []


def may_recover(flow: Flow, backward: Pass, op: Value, starved_input: Value) -> bool:
    """Whether the op multiplies by something that is itself learning, as LoRA's zero matrix is."""
    for other in flow.inputs(op):
        norm = flow.norm(backward, other)
        is_bias = op.op in _WITH_BIAS and len(op.inputs) > 2 and other.id == _bias_of(op)
        if other is not starved_input and norm and norm > 1e-12 and not is_bias:
            return is_product(op)
    return False


def is_product(op: Value) -> bool:
    return op.op.rstrip("_") in _PRODUCTS or op.op in _WITH_BIAS


_PRODUCTS = frozenset(["mul", "matmul", "mm", "bmm", "einsum", "addcmul", "lerp", "tensordot"])
_WITH_BIAS = frozenset(
    ["linear", "addmm", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d",
     "conv_transpose3d", "batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm",
     "multi_head_attention_forward"]
)  # fmt: skip


def _bias_of(op: Value) -> int:
    return op.inputs[0] if op.op == "addmm" else op.inputs[-1]
