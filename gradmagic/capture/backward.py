"""Records backward passes. Hooks are put on the real graph for one pass and then taken off."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..records import NOWHERE, UNMEASURED, Leaf, Pass, Point, Value
from . import measure, private
from .attributes import Attributes
from .context import Context
from .forward import Call, Forward
from .ledger import mark
from .ops import OpInfo
from .private import Node
from .sites import Where, read_locals
from .step_hooks import StepHooks
from .tensors import Origin, grad_fn, tensors_in

_SMALL = 4096  # gradients up to this many elements are kept even without a name
_COUNT_ZEROS = 256
_MAX_POINTS = 400


class Backward:
    def __init__(self, context: Context, forward: Forward, attributes: Attributes) -> None:
        self._context, self._forward, self._attributes = context, forward, attributes
        self._tensors, self._recording = context.tensors, context.recording
        self._repeats: collections.Counter[int] = collections.Counter()
        self._points_per_slot = 1
        self.current: _Run | None = None

    def begin(
        self, info: OpInfo, func: Any, args: Any, kwargs: dict[str, Any], frame: FrameType
    ) -> Call | None:
        call = self._forward.begin(info, func, args, kwargs, frame)
        if call is None:
            return None
        context, where = self._context, call.where
        site = where.spot.index
        is_grad = func is torch.autograd.grad
        roots = tensors_in(args[:1], [])
        asked = args[1] if is_grad and len(args) > 1 else kwargs.get("inputs")
        call.targets = tensors_in([list(asked.values()) if isinstance(asked, dict) else asked], [])
        create_graph = bool(kwargs.get("create_graph"))
        retain = kwargs.get("retain_graph")
        self._repeats[site] += 1
        self._recording.pass_count += 1
        root_ids = tuple(self._tensors.entry(root, site).value.id for root in roots)
        wrt = tuple(self._tensors.entry(each, site).value.id for each in call.targets)
        lives = (self._tensors.entries[id(root)].life for root in roots if create_graph)
        self._attributes.root_lives = [life for life in lives if life]
        record = Pass(
            self._tensors.next_id(), site, self._tensors.step, "grad" if is_grad else "backward",
            root_ids, wrt, create_graph, create_graph if retain is None else bool(retain),
            self._repeats[site], _loop_counters(where), used=is_grad or self._attributes.hooked,
        )  # fmt: skip
        self._recording.passes.append(record)
        if len(roots) == 1:
            self._read_loss(record, roots[0])
        for value in (self._recording.values[each] for each in wrt):
            if leaf := self._recording.leaves.get(value.leaf):
                leaf.wanted = True
        run = self.current = _Run(context, record)
        edges = args[0] if isinstance(args[0], tuple | list) else ()
        nodes = [edge.node for edge in edges if isinstance(edge, GradientEdge)]
        for root in roots:
            if (node := grad_fn(root)) is not None:
                nodes.append(node)
            elif root.requires_grad and private.base_of(root) is root:
                nodes.append(get_gradient_edge(root).node)
        run.hook(nodes)
        count = self._repeats[site]
        deep = self._tensors.unnamed_parameters or not count & (count - 1) or count % 64 == 0
        context.names.scan(where.frames, deep)
        run.choose_what_to_keep()
        context.pending.fetch()
        return call

    def finish(self, call: Call, result: Any) -> None:
        run = self._end(call)
        record = run.record
        if record.kind == "grad":
            results = list(result.values()) if isinstance(result, dict) else result
            values = self._take_results(call, run, results)
            self._context.names.after_op(call.where, "", values)
        self._close(run)

    def failed(self, call: Call, error: BaseException) -> None:
        run = self._end(call)
        record = run.record
        record.failed, record.failed_at = True, run.latest
        values = [self._recording.values[each] for each in (*record.roots, *record.wrt)]
        self._context.failure(error, record.site, record.kind, values, record.id)
        self._context.names.scan(call.where.frames)
        self._close(run)

    def abandon(self) -> None:
        if self.current is not None:
            self.current.unhook()
            self.current = None

    def _end(self, call: Call) -> _Run:
        run = self.current
        assert run is not None
        self.abandon()
        if run.record.create_graph:
            made = (call.first_node, private.next_sequence_number())
            self._tensors.add_region(*made, run.record.site, "gradient")
        return run

    def _read_loss(self, record: Pass, root: Tensor) -> None:
        data = measure.readable(root)
        if data is not None and data.numel() == 1 and data.is_floating_point():

            def deliver(numbers: list[float]) -> None:
                record.loss = numbers[0]

            if measure.is_immediate(data):
                deliver([data.item()])
            else:
                self._context.pending.add(data.detach().clone(), deliver)
        scaled = self._recording.values[record.roots[0]]
        record.scaled = self._forward.last_scaled == scaled.id

    def _take_results(self, call: Call, run: _Run, results: Any) -> list[Value]:
        """`autograd.grad` runs no hook for the tensors that it is asked about."""
        record, values = run.record, []
        if len(results) != len(record.wrt):
            return values
        for tensor, wrt, grad in zip(call.targets, record.wrt, results, strict=True):
            if grad is None:
                continue
            value = self._recording.values[wrt]
            if leaf := self._recording.leaves.get(value.leaf):
                run.leaf_got(leaf, (grad,))
                run.leaf_left(leaf, grad, summed=not measure.is_immediate(grad))
                leaf.summed, leaf.inherited = 1, False
            else:
                run.value_got(value, grad)
            if grad is not tensor and not any(grad is each for each in call.tensors):
                made = self._attributes.gradient_value(
                    grad, "autograd.grad", record.site, record.roots, record.site
                )
                values.append(made.value)
        return values

    def _close(self, run: _Run) -> None:
        context, record = self._context, run.record
        context.pending.fetch()
        if record.kind == "backward":
            for leaf, tensor in run.reached_leaves():
                grad = tensor.grad
                context.ledger.after_pass(record, leaf, grad)
                record.used |= private.has_user_hooks(tensor)
                self._attributes.roots_of[leaf.id] = record.roots, record.site
                run.leaf_left(leaf, grad, summed=leaf.summed > 1 or leaf.inherited)
            context.pending.fetch()
        for number, norm in record.leaves.items():
            leaf = self._recording.leaves[number]
            leaf.passes += 1
            leaf.last_pass = record.id
            leaf.peak = max(leaf.peak, math.inf if math.isnan(norm) else abs(norm))
            context.ledger.settle_norm(leaf)
        for pile in self._recording.piles:
            pile.consumed |= pile.value in record.grads
        if not record.failed and record.leaves:
            self._add_point(record)
        if not record.create_graph:
            context.step_is_over = True
            context.escapes.clear()
        if context.writes.watched:
            context.writes.settle()

    def _add_point(self, record: Pass) -> None:
        """Keep a bounded series: when it is full, neighbours merge into the worse of the two."""
        series, norms = self._recording.series, tuple(record.leaves.values())
        leaves = tuple(record.leaves)
        if series and series[-1].leaves == leaves:
            leaves = series[-1].leaves
        number = self._recording.pass_count
        total = math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)
        series.append(Point(number, record.site, record.repeat, record.loss, total, leaves, norms))
        if len(series) > _MAX_POINTS:
            self._points_per_slot *= 2
            slots: dict[tuple[int, int], Point] = {}
            for point in series[1:-1]:
                slot = (point.number // self._points_per_slot, 0)
                if slot not in slots or _is_worse(point.norm, slots[slot].norm):
                    slots[slot] = point
            series[1:-1] = slots.values()
            if len(series) < _MAX_POINTS * 0.6:
                self._points_per_slot //= 2


class _Run:
    """One pass while it runs. On a GPU the hooks are called from other threads."""

    def __init__(self, context: Context, record: Pass) -> None:
        self._context, self.record = context, record
        self._values = context.recording.values
        self._handles: list[Any] = []
        self._held: list[Node] = []
        self._candidates: list[Value] = []
        self._slots: dict[int, list[Hashable]] = {}
        self._leaves: dict[int, Tensor] = {}
        self._marks: dict[int, tuple[int, int]] = {}
        self.latest = 0

    def hook(self, roots: list[Node]) -> None:
        context, record, handles = self._context, self.record, self._handles
        tensors, watched = context.tensors, context.writes.watched
        steps = StepHooks(context, record, handles)
        self._held = roots  # the node of a leaf that is its own root lives only while it is held
        stack, seen, runs_python = list(roots), set(roots), False
        while stack:
            node = stack.pop()
            if type(node) is private.AccumulateGrad:
                if record.kind == "backward":
                    self._hook_leaf(node)
                continue
            origin = tensors.origin_of(node)
            if origin is not None:
                handles.append(node.register_prehook(functools.partial(self._node_got, origin)))
                for _, value in origin.outputs:
                    self._candidates.append(value)
            runs_python |= steps.hook(node, origin, watched)
            for child, _ in node.next_functions:
                if child is not None and child not in seen:
                    seen.add(child)
                    stack.append(child)
        self._candidates += [self._values[each] for each in record.wrt]
        if runs_python and record.kind == "backward":
            self._note_other_leaves()

    def unhook(self) -> None:
        while self._handles:
            self._handles[-1].remove()
            self._handles.pop()
        self._held = []

    def choose_what_to_keep(self) -> None:
        """Of the values that share a name and a line, as in a loop, the last one."""
        winners: dict[Hashable, Value] = {}
        for value in self._candidates:
            for name in value.names or (value.op,):
                slot = (name, value.site, value.module)
                if slot not in winners or winners[slot].id < value.id:
                    winners[slot] = value
        for slot, value in winners.items():
            if value.names or math.prod(value.shape) <= _SMALL:
                self._slots.setdefault(value.id, []).append(slot)

    def _hook_leaf(self, node: Node) -> None:
        tensor = node.variable
        leaf = self._context.tensors.leaf_of(tensor, self.record.site)
        self._leaves[leaf.id] = tensor
        self._context.ledger.before_pass(leaf, tensor.grad)
        self._handles.append(node.register_prehook(functools.partial(self._leaf_hook, leaf)))

    def _note_other_leaves(self) -> None:
        """A reentrant checkpoint runs a pass of its own, to leaves that are not in this graph."""
        tensors = self._context.tensors
        for number in tensors.leaf_tensors.keys() - self._leaves.keys():
            tensor = tensors.tensor_of(number)
            if tensor is not None and tensor.requires_grad and tensor.is_leaf:
                self._leaves[number], self._marks[number] = tensor, mark(tensor.grad)
                if tensor.grad is None:
                    self._context.ledger.before_pass(self._context.recording.leaves[number], None)

    def reached_leaves(self) -> list[tuple[Leaf, Tensor]]:
        leaves, tensors, self._leaves = self._context.recording.leaves, self._leaves, {}
        for number, before in self._marks.items():
            grad = tensors[number].grad
            if grad is not None and mark(grad) != before:
                self.leaf_got(leaves[number], (grad,))
        self._context.pending.fetch()
        return [(leaves[n], tensor) for n, tensor in tensors.items() if n in self.record.leaves]

    def _node_got(self, origin: Origin, grads: tuple[Tensor | None, ...]) -> None:
        try:
            with private.no_function_modes(), private.no_dispatch_modes():
                for number, value in origin.outputs:
                    self.latest = value.id
                    if (grad := grads[number]) is not None:
                        self.value_got(value, grad)
                if (life := origin.life()) is not None:
                    life.entered, life.freed = True, life.freed or not self.record.retain_graph
        except Exception as error:
            self._context.fault(error)

    def value_got(self, value: Value, grad: Tensor) -> None:
        self._values[value.id] = value
        value.first_pass = value.first_pass or self.record.id
        self._measure(grad, self.record.grads, value.id)
        if value.id in self._slots:
            kept = self._context.kept
            kept.store(value.id, self._slots[value.id], grad, self._is_forced(value))

    def _leaf_hook(self, leaf: Leaf, grads: tuple[Tensor | None, ...]) -> None:
        with self._context.unseen():
            self.leaf_got(leaf, grads)

    def leaf_got(self, leaf: Leaf, grads: tuple[Tensor | None, ...]) -> None:
        if grads[0] is not None:
            self._measure(grads[0], self.record.leaves, leaf.id)

    def leaf_left(self, leaf: Leaf, grad: Tensor | None, summed: bool) -> None:
        """Note the gradient that the user now sees."""

        def deliver(numbers: list[float]) -> None:
            leaf.norm = numbers[0]

        leaf.norm = self.record.leaves.get(leaf.id)
        if grad is None:
            return
        # DDP replaces the gradient with the average over ranks.
        if summed or (torch.distributed.is_available() and torch.distributed.is_initialized()):
            self._deliver(measure.norm(grad), deliver)
        data = measure.readable(grad)
        if data is not None and data.numel() <= _COUNT_ZEROS and measure.is_immediate(data):
            leaf.zeros = data.numel() - int(torch.count_nonzero(data))
        slot = (leaf.names[0], leaf.site) if leaf.names else leaf.site
        slots = [leaf.id if slot == NOWHERE or leaf.owned or leaf.optimizers else slot]
        self._context.kept.store(leaf.id, slots, grad, self._is_forced(leaf))

    def _measure(self, grad: Tensor, norms: dict[int, float], key: int) -> None:
        size = measure.norm(grad)
        if type(size) is float:
            norms[key] = size
        elif size is None:
            norms[key] = UNMEASURED
        else:
            self._deliver(size, lambda numbers: norms.__setitem__(key, numbers[0]))

    def _deliver(self, size: float | Tensor | None, to: Callable[[list[float]], None]) -> None:
        if isinstance(size, Tensor):
            self._context.pending.add(size, to)
        elif size is not None:
            to([size])

    def _is_forced(self, item: Value | Leaf) -> bool:
        keep = self._context.settings.keep
        return bool(keep) and any(name.matches(text) for name in item.names for text in keep)


def _is_worse(norm: float, than: float) -> bool:
    return math.isfinite(than) and not norm <= than


def _loop_counters(where: Where) -> str:
    counters = []
    for line, frame in zip(reversed(where.spot.lines), reversed(where.frames), strict=True):
        if line.counters:
            variables = read_locals(frame)
            counters += [
                f"{name}={variables[name]}"
                for name in line.counters
                if type(variables.get(name)) is int and name != "_"
            ]
    return ", ".join(counters)
