"""Records ops: their values, the graph they build or cut, and the memory they write."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ..records import (
    EXISTING,
    FROM_GRADIENT,
    INFERENCE_MODE,
    NO_GRAD,
    NOT_DIFFERENTIABLE,
    NOWHERE,
    Value,
    Write,
)
from . import nonfinite, private, view_saves
from .context import Context
from .ops import SHARES_WITH_NUMPY, OpInfo
from .private import Node
from .sites import Where
from .tensors import Entry, Life, grad_fn, tensors_in

_ZEROING = ("zero_", "_foreach_zero_")
_SCALE = torch.amp.GradScaler.scale.__code__
_NUMBERS = (float, int, list, tuple)


class Call:
    """One call, from just before it runs until it is recorded."""

    __slots__ = (
        "args", "entries", "extra", "first_node", "flags", "func", "info", "kwargs", "scales",
        "targets", "tensors", "versions", "visited", "where",
    )  # fmt: skip

    def __init__(
        self, info: OpInfo, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], where: Where
    ) -> None:
        self.info, self.func, self.args, self.kwargs, self.where = info, func, args, kwargs, where
        self.tensors = tensors_in(args, [])
        if kwargs:
            tensors_in(kwargs.values(), self.tensors)
        self.versions = list(map(private.version, self.tensors))
        self.entries: list[Entry] | None = None
        self.targets: list[Tensor] = []
        self.flags: list[bool] = []  # requires_grad before a write
        self.scales = False
        self.extra: list[Value] = []  # inputs that are not arguments
        self.visited: set[int] = set()  # nodes whose saved tensors are noted
        self.first_node = private.next_sequence_number()


class Forward:
    def __init__(self, context: Context, on_step: Callable[[], None]) -> None:
        self._context, self._on_step = context, on_step
        self._tensors, self._recording = context.tensors, context.recording
        self.no_grad_site = self.inference_site = NOWHERE
        self.last_scaled = 0  # the latest loss that a GradScaler has multiplied
        self.module_sites: Callable[[Where], int] = lambda where: NOWHERE

    def begin(
        self, info: OpInfo, func: Any, args: Any, kwargs: dict[str, Any], frame: FrameType
    ) -> Call | None:
        where = self._context.sites.locate(frame)
        if where is None:
            return None
        self._context.names.before_op(where)
        call = Call(info, func, args, kwargs, where)
        call.scales = frame.f_code is _SCALE
        if info.writes or (kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None)):
            first = [kwargs["out"]] if "out" in kwargs else args[:1] or call.tensors[:1]
            self.prepare_write(call, tensors_in(first, []))
        return call

    def prepare_write(self, call: Call, targets: list[Tensor]) -> None:
        """After a write, it is too late to learn the old state."""
        call.targets, call.flags = targets, [tensor.requires_grad for tensor in call.tensors]
        call.entries = self._entries(call, torch.is_grad_enabled())
        for target in targets:
            self._context.writes.before(target, self._tensors.entries[id(target)].memory)

    def failed(self, call: Call, error: BaseException) -> None:
        entries = call.entries or self._entries(call, False)
        self._context.names.scan(call.where.frames)
        for tensor, entry in zip(call.tensors, entries, strict=True):
            nonfinite.count(self._context, tensor, entry.value)
        subjects = [entry.value for entry in entries]
        if call.targets:
            subjects.insert(0, self._tensors.entries[id(call.targets[0])].value)
        self._context.failure(error, call.where.spot.index, call.info.name, subjects)

    def finish(self, call: Call, result: Any) -> list[Value]:
        context, info, tensors = self._context, call.info, call.tensors
        outputs = [result] if isinstance(result, Tensor) else tensors_in((result,), [])
        written: list[Tensor] = []
        for tensor, before in zip(tensors, call.versions, strict=True):
            if len(outputs) == 1 and outputs[0] is tensor:
                outputs = []
            if private.version(tensor) != before and not any(tensor is t for t in written):
                written.append(tensor)
        if len(outputs) > 1:
            given = set(map(id, tensors))
            outputs = list({id(o): o for o in outputs if id(o) not in given}.values())
        if call.targets and not written:
            if info.name == "detach_":
                outputs = call.targets
            elif info.writes or call.versions[0] < 0:
                written = call.targets
        if not outputs and not written:
            return []

        grad_mode = torch.is_grad_enabled()
        has_graph = False
        if grad_mode:
            for output in outputs or written:
                if output.requires_grad:
                    has_graph = True
                    break
        if has_graph and context.step_is_over:
            self._on_step()
        entries = call.entries or self._entries(call, has_graph)
        spot = call.where.spot
        module = context.names.module_path(call.where) if call.where.modules else ""
        inputs = self._inputs(call, entries, module, bool(written))
        inferred = self.inferred(call, inputs) if context.escapes else ()
        self._recording.op_count += 1

        values, life = [], None
        ids = tuple([value.id for value in inputs])
        ancestry, had_graph = 0, False
        for value in inputs:
            ancestry |= value.ancestry
            had_graph = had_graph or value.requires_grad
        for index, tensor in enumerate(outputs + written if written else outputs):
            is_write = index >= len(outputs)
            value = self._tensors.new_value(tensor, info.name, spot.index, module, ids)
            value.ancestry, value.inferred = ancestry, inferred
            if is_write and len(written) > 1 and info.name.startswith("_foreach"):
                self._pair_up(call, value, index - len(outputs))
            node = grad_fn(tensor) if has_graph and tensor.requires_grad else None
            if is_write and node is not None and _is_older(node, call):
                node = None  # written under no_grad inside the call
            if node is not None:
                if life is None:
                    life = Life([entry.life for entry in entries if entry.life], value)
                self._tensors.attach(tensor, node, value, life)
                self._note_saves(call, node, life, is_write)
            elif had_graph or info.always_cut:
                self._mark_cut(value, call, had_graph, grad_mode)
            if is_write:
                self._write(call, tensor, value, life if node is not None else None)
            else:
                entry = self._tensors.bind(tensor, value, life if node is not None else None)
                if node is None:
                    self._note_plain_output(tensor, entry, spot.index)
            nonfinite.check(context, call, tensor, value, inputs)
            values.append(value)
        if call.scales:
            self.last_scaled = values[0].id
        context.names.after_op(call.where, module, values)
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
            module = context.names.module_path(call.where)
            name = call.info.name.strip("_")
            value = self._tensors.new_value(tensor, name, spot.index, module, (source.id,))
            value.ancestry, value.cut, value.dtype = source.ancestry, call.info.cut, "python"
            value.nans, value.infs = source.nans, source.infs
            if call.info.name in SHARES_WITH_NUMPY:
                value.memory, value.dtype = source.memory, "numpy"
            context.escapes.add(call.where, value, result)

    def _entries(self, call: Call, look_at_graph: bool) -> list[Entry]:
        entry, site = self._tensors.entry, call.where.spot.index
        return [entry(tensor, site, look_at_graph) for tensor in call.tensors]

    def _inputs(self, call: Call, entries: list[Entry], module: str, writes: bool) -> list[Value]:
        context, spot = self._context, call.where.spot
        templates = call.info.templates
        skipped = range(len(entries))[templates] if templates else ()
        inputs: dict[int, Value] = {}
        for index, entry in enumerate(entries):
            if index in skipped and (index or not call.args or call.args[0] is call.tensors[0]):
                continue
            value, memory = entry.value, entry.memory
            inputs[value.id] = value
            if value.leaf:
                leaf = self._recording.leaves.get(value.leaf)
                if leaf is not None and leaf.first_use == NOWHERE and _is_a_use(call, writes):
                    leaf.first_use = spot.index
                    if not leaf.names:
                        context.names.name_parameter(call.tensors[index], entry, call.where, module)
            if memory is not None and memory.grad_of:
                context.ledger.touched(memory, spot, writes and not index)
        for value in call.extra:
            inputs[value.id] = value
        return list(inputs.values())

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

    def _pair_up(self, call: Call, value: Value, index: int) -> None:
        """In a foreach op, each result depends on its own element of each list."""
        lists = [a for a in call.args if isinstance(a, list | tuple) and index < len(a)]
        own = [self._tensors.entries.get(id(each[index])) for each in lists]
        value.inputs = tuple({entry.value.id: None for entry in own if entry})

    def _mark_cut(self, value: Value, call: Call, had_graph: bool, grad_mode: bool) -> None:
        if call.where.spot.via == "deepcopy" and call.info.cut:
            value.cut = "copy.deepcopy()"
        elif call.info.always_cut or not had_graph:
            value.cut = call.info.cut
        elif torch.is_inference_mode_enabled():
            value.cut, value.cut_site = INFERENCE_MODE, self.inference_site
        elif not grad_mode:
            value.cut, value.cut_site = NO_GRAD, self.no_grad_site
        else:
            value.cut = call.info.cut or NOT_DIFFERENTIABLE

    def _note_plain_output(self, tensor: Tensor, entry: Entry, site: int) -> None:
        if tensor.requires_grad and private.base_of(tensor) is tensor:
            self._tensors.make_leaf(tensor, entry, site)
        memory = entry.memory
        if memory is not None and entry.value.op in ("as_tensor", "asarray", "frombuffer"):
            storage = memory()
            if not memory.foreign and storage is not None and not storage.resizable():
                memory.foreign, memory.foreign_site = True, site

    def _note_saves(self, call: Call, node: Node, life: Life, is_write: bool) -> None:
        """Look at every node that the call has made, once."""
        writes = self._context.writes
        versions = (
            dict(zip(map(id, call.tensors), call.versions, strict=True)) if is_write else None
        )
        if private.next_sequence_number() - call.first_node == 1 and not is_write:
            if not call.visited:
                call.visited.add(call.first_node)
                writes.note_saves(node, life)
            return
        stack = [node]
        while stack:
            each = stack.pop()
            number = private.sequence_number(each)
            if number in call.visited or type(each) is private.AccumulateGrad:
                continue
            call.visited.add(number)
            if number >= call.first_node or each is node:
                writes.note_saves(each, life, versions)
                if is_write and type(each).__name__ == "CopySlices":
                    for tensor, is_result in view_saves.predict(call):
                        writes.note_saved(tensor, number, life, None if is_result else versions)
                stack += [child for child, _ in each.next_functions if child is not None]

    def _write(self, call: Call, target: Tensor, value: Value, life: Life | None) -> None:
        context, spot = self._context, call.where.spot
        entry = self._tensors.entries[id(target)]
        old, memory = entry.value, entry.memory
        write = Write(value.id, spot.index, self._tensors.step, call.info.name, old.id)
        context.writes.after(write, target, memory)
        if write.hazards:
            write.made_at = self.module_sites(call.where)
        self._recording.writes.append(write)
        if life is not None or not target.requires_grad:
            entry = self._tensors.bind(target, value, life)
            if old.leaf and life is None:
                self._tensors.make_leaf(target, entry, NOWHERE, old.leaf)
            base = self._tensors.entries.get(id(private.base_of(target)))
            if base is not None and life is not None:
                base.life = life
        elif old.leaf:  # under no_grad: the tensor stays the leaf that it was
            value.inputs = tuple(each for each in value.inputs if each != old.id)
            if not any(self._recording.values[each].requires_grad for each in value.inputs):
                value.cut = ""
        if memory is None:
            return
        value.memory, memory.written = memory.id, value
        if entry.value is value:
            entry.seen = value
        leaves = self._recording.leaves
        if memory.leaf in leaves and life is None:
            write.kind = "update"
            if value.ancestry & FROM_GRADIENT:
                leaf = leaves[memory.leaf]
                context.ledger.use(leaf, "update")
                leaf.updated, leaf.update_site = value.id, spot.index
        if memory.grad_of in leaves:
            if _zeroes(call):
                owner = self._tensors.tensor_of(memory.grad_of)
                grad = target if owner is None else owner.grad
                if grad is None or target.numel() == grad.numel():
                    context.ledger.cleared(leaves[memory.grad_of], spot.index, grad)
            elif not spot.via:
                context.ledger.edited(leaves[memory.grad_of], replaced=call.info.name == "copy_")


def _is_older(node: Node, call: Call) -> bool:
    return private.sequence_number(node) < call.first_node


def _zeroes(call: Call) -> bool:
    name, args = call.info.name, call.args
    if name == "setitem" and (
        args[1] is ... or (type(args[1]) is slice and args[1] == slice(None))
    ):
        name = "fill_"
    by_zero = name in ("fill_", "mul_") and type(args[-1]) in (int, float) and args[-1] == 0
    return by_zero or name in _ZEROING


def _is_a_use(call: Call, writes: bool) -> bool:
    """Initialising, converting or copying a parameter is not yet using it."""
    return not writes and not call.info.always_cut and call.where.spot.via not in _HOUSEKEEPING


_HOUSEKEEPING = frozenset(["__init__", "to", "cuda", "cpu", "float", "double", "half", "deepcopy"])
