"""Records ops: their values, and the graph that they build or cut. This is the hot path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ..records import EXISTING, INFERENCE_MODE, NO_GRAD, NOT_DIFFERENTIABLE, NOWHERE, Value
from . import anchors, in_place, nonfinite, private, view_saves
from .call import Call
from .context import Context
from .ops import SHARES_WITH_NUMPY, OpInfo
from .private import Node, next_sequence_number, versions_of
from .tensors import Entry, Life, grad_fn, tensors_in

_SCALE = torch.amp.GradScaler.scale.__code__
_FEW = 8
_NUMBERS = (float, int, list, tuple)
# Initialising, converting or copying a parameter is not yet using it.
_HOUSEKEEPING = frozenset(["__init__", "to", "cuda", "cpu", "float", "double", "half", "deepcopy"])


class Forward:
    def __init__(self, context: Context, on_step: Callable[[], None]) -> None:
        self._context, self._on_step = context, on_step
        self._tensors, self._recording = context.tensors, context.recording
        self._names = context.names
        self.no_grad_site = self.inference_site = NOWHERE
        self.last_scaled = 0  # the latest loss that a GradScaler has multiplied

    def begin(
        self, info: OpInfo, func: Any, args: Any, kwargs: dict[str, Any], frame: FrameType
    ) -> Call | None:
        where = self._context.sites.locate(frame)
        if where is None:
            return None
        self._names.before_op(where)
        tensors = tensors_in(args, [])
        if kwargs:
            tensors_in(kwargs.values(), tensors)
        call = Call(
            info, func, args, kwargs, where, tensors, versions_of(tensors), next_sequence_number(),
            frame.f_code is _SCALE,
        )  # fmt: skip
        if info.writes or (kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None)):
            first = [kwargs["out"]] if "out" in kwargs else args[:1] or tensors[:1]
            self.prepare_write(call, tensors_in(first, []))
        return call

    def prepare_write(self, call: Call, targets: list[Tensor]) -> None:
        """After a write, it is too late to learn the old state."""
        call.targets, call.flags = targets, [tensor.requires_grad for tensor in call.tensors]
        call.entries = self._entries(call, is_grad_enabled())
        for target in targets:
            if (memory := self._tensors.entries[id(target)].memory) is not None:
                self._context.writes.before(target, memory)
                self._context.leaf_copies.before_change(memory.grad_of)

    def failed(self, call: Call, error: BaseException) -> None:
        entries = call.entries or self._entries(call, False)
        self._names.scan(call.where.frames)
        subjects = [entry.value for entry in entries]
        if call.targets:
            subjects.insert(0, self._tensors.entries[id(call.targets[0])].value)
        self._context.failure(error, call.where.spot.index, call.info.name, subjects)
        self._context.pending.fetch()
        for tensor, entry in zip(call.tensors, entries, strict=True):
            nonfinite.count(tensor, entry.value)

    def finish(self, call: Call, result: Any) -> list[Value]:
        context, tensors, info, where = self._context, self._tensors, call.info, call.where
        outputs, written = _results(call, result)
        if not outputs and not written:
            return []
        has_graph = False
        if is_grad_enabled():
            for output in outputs or written:
                has_graph = has_graph or output.requires_grad
        if has_graph and context.step_is_over:
            self._on_step()
        self._recording.op_count += 1
        site = where.spot.index
        module = self._names.module_path(where) if where.modules else ""
        inputs, parents = self._inputs(call, module, has_graph, bool(written))
        inferred = self.inferred(call, inputs) if context.escapes.waiting else ()
        ids: tuple[int, ...] = ()
        ancestry = suspicious = 0
        for value in inputs:
            ancestry |= value.ancestry
            suspicious |= value.nans | value.infs
            if len(inputs) <= _FEW and value.id not in ids:
                ids += (value.id,)
        ids = ids or tuple({value.id: None for value in inputs})

        values: list[Value] = []
        life, visited = None, None
        for tensor in [*outputs, *written] if written else outputs:
            is_write = len(values) >= len(outputs)
            value = tensors.new_value(tensor, info.name, site, module, ids)
            value.ancestry, value.inferred = ancestry, inferred
            node = tensor.grad_fn if has_graph and not is_write else None
            if is_write:
                node = grad_fn(tensor) if has_graph else None
                if info.name.startswith("_foreach"):
                    in_place.pair_up(context, call, value, len(values) - len(outputs))
                if node is not None and private.sequence_number(node) < call.first_node:
                    node = None  # written under no_grad inside the call
            if node is not None:
                life = life or Life(parents, value)
                number = tensors.attach(tensor, node, value, life)
                below = 0
                for parent in parents:
                    if parent.depth > below:
                        below = parent.depth
                life.depth = below + (number - call.first_node + 1 if call.first_node else 1)
                if life.depth // anchors.SPACING > below // anchors.SPACING:
                    anchors.hold(node)
                if is_write or number != call.first_node or len(outputs) > 1:
                    visited = self._note_all_saves(call, tensor, life, is_write, visited or set())
                elif private.saved_slots(type(node)):
                    context.writes.note_saves(node, number, life, tensor)
            elif info.always_cut or any(each.requires_grad for each in inputs):
                self._mark_cut(value, call)
            if is_write:
                in_place.record_write(context, call, tensor, value, life if node else None)
            elif node is not None:
                tensors.bind(tensor, value, life)
            else:
                self._note_plain_output(tensor, tensors.bind(tensor, value), site)
            nonfinite.check(context, call, tensor, value, inputs, suspicious)
            values.append(value)
        if call.scales:
            self.last_scaled = values[0].id
        if where.spot.exact or where.spot.assigning:
            self._names.after_op(where, module, values)
        return values

    def escaped(self, call: Call, result: Any) -> None:
        """`.item()`, `.numpy()` and their like."""
        context, spot = self._context, call.where.spot
        if not call.tensors:
            return
        tensor, entry = call.tensors[0], self._entries(call, False)[0]
        source, memory = entry.value, entry.memory
        if memory is not None:
            if memory.grad_of:
                context.ledger.touched(memory, spot, writes=False)
            if call.info.name in SHARES_WITH_NUMPY:
                context.writes.share_with_numpy(memory, spot.index)
        if source.ancestry:
            module = self._names.module_path(call.where)
            name = call.info.name.strip("_")
            value = self._tensors.new_value(tensor, name, spot.index, module, (source.id,))
            value.ancestry, value.cut, value.dtype = source.ancestry, call.info.cut, "python"
            context.pending.inherit(value, source)
            if call.info.name in SHARES_WITH_NUMPY:
                value.memory, value.dtype = source.memory, "numpy"
            context.escapes.add(call.where, value, result)

    def inferred(self, call: Call, inputs: list[Value]) -> tuple[int, ...]:
        """Add the inputs that came by way of Python numbers or numpy."""
        given = [*call.args, *call.kwargs.values()]
        numbers = [a for a in given if type(a) in _NUMBERS or type(a).__module__ == "numpy"]
        if call.tensors and call.info.name not in ("tensor", "setitem"):
            numbers = [a for a in numbers if not isinstance(a, int | list | tuple)]
        unexplained = [v for v in inputs if v.op == EXISTING and v.site == call.where.spot.index]
        unexplained = [v for v in unexplained if not v.leaf and v.step == self._tensors.step]
        if not numbers and not unexplained:
            return ()
        found = self._context.escapes.feeding(call.where, numbers + unexplained)
        found = [v for v in {v.id: v for v in found}.values() if v.id in self._recording.values]
        inputs += found
        return tuple(value.id for value in found)

    def _entries(self, call: Call, look_at_graph: bool) -> list[Entry]:
        entry, site = self._tensors.entry, call.where.spot.index
        return [entry(tensor, site, look_at_graph) for tensor in call.tensors]

    def _inputs(
        self, call: Call, module: str, has_graph: bool, writes: bool
    ) -> tuple[list[Value], tuple[Life, ...]]:
        spot, known, templates = call.where.spot, call.entries, call.info.templates
        inputs, parents = [], []
        for index, tensor in enumerate(call.tensors):
            if templates and _is_template(call, index, templates):
                continue
            entry = known[index] if known else self._tensors.entry(tensor, spot.index, has_graph)
            value, memory = entry.value, entry.memory
            inputs.append(value)
            if entry.life is not None:
                parents.append(entry.life)
            elif value.leaf:
                leaf = self._recording.leaves.get(value.leaf)
                if leaf is not None and leaf.first_use == NOWHERE:
                    if not (writes or call.info.always_cut or spot.via in _HOUSEKEEPING):
                        leaf.first_use = spot.index
                    if not leaf.names:
                        self._names.name_parameter(tensor, entry, call.where, module)
            if memory is not None and memory.grad_of:
                self._context.ledger.touched(memory, spot, writes and not index)
        inputs += call.extra
        return inputs, tuple(parents)

    def _mark_cut(self, value: Value, call: Call) -> None:
        if call.where.spot.via == "deepcopy" and call.info.cut:
            value.cut = "copy.deepcopy()"
        elif call.info.always_cut:
            value.cut = call.info.cut
        elif torch.is_inference_mode_enabled():
            value.cut, value.cut_site = INFERENCE_MODE, self.inference_site
        elif not is_grad_enabled():
            value.cut, value.cut_site = NO_GRAD, self.no_grad_site
        else:
            value.cut = call.info.cut or NOT_DIFFERENTIABLE

    def _note_plain_output(self, tensor: Tensor, entry: Entry, site: int) -> None:
        if tensor.requires_grad and private.base_of(tensor) is tensor:
            self._tensors.make_leaf(tensor, entry, site)
        memory = entry.memory
        if memory is not None and entry.value.op in ("as_tensor", "asarray", "frombuffer"):
            storage = memory.storage()
            if not memory.foreign and storage is not None and not storage.resizable():
                memory.foreign, memory.foreign_site = True, site

    def _note_all_saves(
        self, call: Call, result: Tensor, life: Life, is_write: bool, visited: set[int]
    ) -> set[int]:
        """Look at every node that the call has made, once."""
        writes, node = self._context.writes, result.grad_fn
        versions = (
            dict(zip(map(id, call.tensors), call.versions, strict=True)) if is_write else None
        )
        first_node = call.first_node if next_sequence_number() else private.sequence_number(node)
        stack: list[Node] = [node]
        while stack:
            each = stack.pop()
            number = private.sequence_number(each)
            if number in visited or type(each) is private.AccumulateGrad:
                continue
            visited.add(number)
            if number >= first_node or each is node:
                writes.note_saves(each, number, life, result, versions)
                if is_write and type(each).__name__ == "CopySlices":
                    for tensor, is_result in view_saves.predict(call):
                        writes.note_saved(tensor, number, life, None if is_result else versions)
                stack += [child for child, _ in each.next_functions if child is not None]
        return visited


def _results(call: Call, result: Any) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The new tensors that the call returned, and the arguments that it wrote."""
    given = call.tensors
    versions = versions_of(given)
    if type(result) is Tensor and versions == call.versions and not call.targets:
        for tensor in given:
            if tensor is result:
                return (), ()
        return (result,), ()
    known = set(map(id, given))
    outputs = {id(each): each for each in tensors_in((result,), []) if id(each) not in known}
    changes = zip(given, call.versions, versions, strict=True)
    written = list({id(each): each for each, before, now in changes if before != now}.values())
    if call.targets and not written:
        if call.info.name == "detach_":
            return call.targets, ()
        if call.info.writes or versions[0] < 0:  # some kernels and all inference tensors count none
            written = list(call.targets)
    return list(outputs.values()), written


def _is_template(call: Call, index: int, templates: slice) -> bool:
    is_positional = bool(call.args) and call.args[0] is call.tensors[0]
    return index in range(len(call.tensors))[templates] and (index > 0 or is_positional)
