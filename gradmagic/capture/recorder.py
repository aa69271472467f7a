"""The recorder: routes each intercepted call to its watcher, and owns start and stop."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..records import EARLIER_GRAPH, NOWHERE, Value
from . import anchors, nonfinite, piles, private
from . import context as limits
from .attributes import Attributes
from .backward import Backward
from .call import Call
from .context import Context, Settings
from .forward import Forward
from .frames import read_locals
from .functions import Functions
from .interception import Interception
from .ops import OpInfo, Role
from .optimizers import Optimizers
from .private import Node, in_functorch, in_jit_trace, must_hide, no_function_modes, no_modes
from .tensors import Life, tensors_in

_OP = Role.OP
_CROWDED = 25_000  # values


class Recorder:
    """Only the innermost running recorder watches; the others wait for it."""

    _running: ClassVar[list[Recorder]] = []

    def __init__(self, settings: Settings) -> None:
        context = self.context = Context(settings)
        self.recording = context.recording
        self.recording.gaps += private.missing_features()
        self.watching = True
        self._waits_for_capture = False
        self._thread = 0
        self._restore_switch: Callable[[], object] = bool
        self._crowded_at = min(_CROWDED, limits.OP_LIMIT)
        self._hidden: Callable[[], Any] = no_modes
        self._captured: list[Tensor] | None = None  # set inside a custom Function's forward
        forward = self._forward = Forward(context, self._begin_step)
        attributes = self._attributes = Attributes(context, forward)
        backward = self._backward = Backward(context, forward, attributes)
        self._functions = Functions(context, forward)
        self.optimizers = Optimizers(context)
        self._interception = Interception(self)
        context.names.on_optimizer = self.optimizers.note
        context.tensors.on_untraced_graph = self._untraced_graph
        self._begin: dict[Role, Callable[..., Call | None]] = {
            Role.BACKWARD: backward.begin,
            Role.SET_GRAD: attributes.begin_grad_set,
            Role.SET_DATA: attributes.begin_data_set,
            Role.SET_FLAG: attributes.begin_flag_set,
        }
        self._finish: dict[Role, Callable[[Call, Any], object]] = {
            Role.OP: forward.finish,
            Role.ESCAPE: forward.escaped,
            Role.BACKWARD: backward.finish,
            Role.GET_GRAD: attributes.grad_was_read,
            Role.SET_GRAD: attributes.grad_was_set,
            Role.SET_DATA: attributes.data_was_set,
            Role.SET_FLAG: attributes.flag_was_set,
            Role.HOOK: attributes.hook_was_added,
            Role.SHOW: attributes.was_shown,
        }

    def start(self, opener: FrameType | None) -> None:
        """Begin or go on watching. `opener` is the frame whose variables are the top level."""
        running = self._running
        if running and running[-1]._thread != threading.get_ident():
            raise RuntimeError("gradmagic is already tracing in another thread; one at a time.")
        try:
            self.context.sites.opener, self._thread = opener, threading.get_ident()
            self.context.sites.forget_unnamed_files()
            self._restore_switch = private.remember_mode_switch()
            running.append(self)
            if len(running) > 1:
                running[-2].context.gap("What ran inside a nested trace is in that trace only.")
                running[-2]._interception.uninstall()
            self._interception.install()
        except BaseException:
            self.pause()
            raise

    def pause(self) -> None:
        """Take everything out of torch. An interrupt waits until that is done."""
        running = self._running
        try:
            self._backward.abandon()
            self._interception.uninstall()
            self._restore_switch()
            if self in running:
                if running[-1] is self and len(running) > 1:
                    running[-2]._interception.uninstall()
                    running[-2]._interception.install()
                running.remove(self)
        except KeyboardInterrupt:
            self.pause()
            raise

    def take_stock(self, error: BaseException | None, frames: list[FrameType]) -> None:
        """Record how things stand now: names, the exception, and what is still alive."""
        context = self.context
        self.optimizers.inside, self._captured = False, None
        with context.unseen():  # apart, as the device may have failed for good
            context.pending.fetch()
            context.leaf_copies.settle()
        with context.unseen():
            context.names.before_op(None)
            self.recording.bindings.clear()  # those of a file that has ended are out of date
            context.names.scan(frames)
            self._note_ending(error)
            context.writes.settle(final=True)
            context.ledger.find_holders(context.names.reachable(frames))
            piles.record_piles(context)

    def gradients(self) -> dict[int, Tensor]:
        with self.context.unseen():
            self.context.leaf_copies.settle()
        return self.context.kept.gradients()

    def final_gradients(self) -> dict[int, Tensor]:
        """The kept gradients, off the accelerator."""
        moved = {}
        with self.context.unseen():
            moved = {key: each.cpu() for key, each in self.gradients().items()}
        return moved

    def release(self) -> None:
        self._restore_switch()
        self._restore_switch = bool
        self.context.release()
        anchors.sweep()
        self.context.settings = Settings()
        self.optimizers.release()
        self._interception.release()

    def forget_dropped(self) -> None:
        """After steps were dropped from the recording, let go of what served only them."""
        tensors = self.context.tensors
        for number in [n for n, origin in tensors.origins.items() if origin.life() is None]:
            del tensors.origins[number]
        for number in tensors.leaf_tensors.keys() - self.recording.leaves.keys():
            del tensors.leaf_tensors[number]
            self.context.ledger.forget(number)
            self._attributes.roots_of.pop(number, None)

    def live_leaves(self) -> set[int]:
        return {n for n, entry in self.context.tensors.leaf_tensors.items() if entry() is not None}

    def before(self, info: OpInfo, func: Any, args: Any, kwargs: Any, frame: FrameType) -> Any:
        if not self.watching:
            return None
        role = info.role
        if self.optimizers.inside and self.optimizers.is_inside(frame):
            if not self.context.sites.is_user(frame.f_code):
                return None
            if role is not Role.GET_GRAD:  # the user's own optimizer may keep a .grad
                with self.context.unseen():
                    self._attributes.note_gradient_use(args, frame)
                return None
        if role is not _OP and frame.f_code.co_name == "zero_grad" and role in _CLEARING:
            if role is Role.SET_GRAD:
                with self.context.unseen():
                    self._attributes.zero_grad(args[0], frame)
            return None
        try:
            self._hidden = no_modes if must_hide() else no_function_modes
            with self._hidden():
                if in_functorch() or in_jit_trace() or self._captured is not None:
                    return self._note_hidden(args, kwargs)
                if role is _OP:
                    return self._forward.begin(info, func, args, kwargs, frame)
                if role is Role.GRAD_MODE:
                    return self._attributes.grad_mode_is_set(args[0], frame)
                begin: Callable[..., Call | None] = self._begin.get(role) or self._forward.begin
                return begin(info, func, args, kwargs, frame)
        except Exception as error:
            self._backward.abandon()
            self.context.fault(error)
            return None

    def after(self, call: Call, result: Any) -> None:
        try:
            with self._hidden():
                self._finish[call.info.role](call, result)
        except Exception as error:
            self.context.fault(error)
        if len(self.recording.values) > self._crowded_at:
            self._make_room(call.where.spot.index)

    def _make_room(self, site: int) -> None:
        context, recording = self.context, self.recording
        if self._backward.current is None and self._captured is None:
            with context.unseen():
                entries = list(context.tensors.entries.values())
                waiting = (value for recent in context.escapes.waiting.values() for value in recent)
                context.settings.on_crowded(
                    [*(e.value.id for e in entries), *(v.id for v in waiting)]
                )
        size = len(recording.values)
        self._crowded_at = min(max(_CROWDED, 4 * size), limits.OP_LIMIT)
        if size > limits.OP_LIMIT * 0.9:
            self.watching, recording.opaque = False, True
            context.gap(
                f"Recording stopped at {recording.sites[site].location}, with {size:,} tensors in "
                "a few steps. The rest of the code ran unwatched."
            )

    def failed(self, call: Call, error: BaseException) -> None:
        with self.context.unseen():
            watcher = self._backward if call.info.role is Role.BACKWARD else self._forward
            watcher.failed(call, error)

    def apply(self, function: type, original: Any, args: Any, kwargs: Any, frame: FrameType) -> Any:
        """A custom Function's `apply`."""
        __tracebackhide__ = True
        call = self.before(OpInfo(function.__name__, _OP), original, args, kwargs, frame)
        if call is None:
            return original(*args, **kwargs)
        with self.context.unseen():
            self._forward.prepare_write(call, [])
            if self._functions.should_verify(call, function):
                self._functions.verify(call, function, original)
                call.first_node = private.next_sequence_number()
        captured = self._captured = []
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            self.failed(call, error)
            raise
        finally:
            self._captured = None
        with self.context.unseen():
            self._functions.finish(call, function, result, captured)
        return result

    def run_as_one_op(
        self, module: torch.nn.Module, run: Any, args: Any, kwargs: Any, frame: FrameType
    ) -> Any:
        __tracebackhide__ = True
        call = self.before(OpInfo(type(module).__name__, _OP), run, args, kwargs, frame)
        result = run(*args, **kwargs)
        if call is not None:
            with self.context.unseen():
                site, entry = call.where.spot.index, self.context.tensors.entry
                call.extra = [entry(each, site).value for each in module.parameters()]
            self.after(call, result)
        return result

    def rewrapped(
        self, info: OpInfo, args: Any, kwargs: Any, result: Any, frame: FrameType
    ) -> None:
        call = self.before(info, None, args, kwargs, frame)
        if call is not None and isinstance(result, Tensor):
            with self.context.unseen():
                self._attributes.rewrapped(call, result)

    def inference_entered(self, mode: Any, frame: FrameType) -> None:
        with self.context.unseen():
            self._forward.inference_site = self.context.sites.index(frame)

    def optimizer_made(self, optimizer: Any, frame: FrameType) -> None:
        with self.context.unseen():
            self.optimizers.note(optimizer, site=self.context.sites.index(frame))

    def module_made(self, module: Any, frame: FrameType) -> None:
        with self.context.unseen():
            self.context.names.module_made(module, self.context.sites.index(frame))

    def swapped(self, tensor: Tensor) -> None:
        """The object is about to get another tensor's contents."""
        with self.context.unseen():
            self.context.saves.catch_up()
        if (entry := self.context.tensors.entries.get(id(tensor))) is not None:
            entry.flag = None  # type: ignore[assignment]

    def before_graph_capture(self) -> None:
        """A kernel of ours would become part of a CUDA graph, and a wait would end its capture."""
        if self.watching:
            with self.context.unseen():
                self.context.pending.fetch()
            self.watching, self._waits_for_capture = False, True
            self.graph_replayed(None, None)

    def after_graph_capture(self) -> None:
        if self._waits_for_capture:
            self.watching, self._waits_for_capture = True, False

    def graph_replayed(self, graph: Any, frame: FrameType | None) -> None:
        self.context.gap("What a CUDA graph runs was not recorded.")
        self.recording.opaque = True

    def compiled_call(self, frame: FrameType) -> int:
        with self.context.unseen():
            self.context.saves.catch_up()
            if (where := self.context.sites.locate(frame)) is not None:
                self.context.names.before_op(where)
                self.context.names.after_op(where, "", [])
                place = where.spot.lines[0].location
                self.context.gap(f"The compiled code called at {place} is one node.")
                self.recording.opaque = True
                return where.spot.index
        return NOWHERE

    def _note_hidden(self, args: Any, kwargs: Any) -> None:
        if in_functorch():
            self.context.gap("What ran inside torch.func transforms was not recorded.")
            self.recording.opaque = True
        elif self._captured is not None:
            for tensor in tensors_in([args, list(kwargs.values())], []):
                # Views that forward takes of its inputs claim to require grad too.
                is_own_view = private.base_of(tensor) is not tensor and (
                    id(tensor) not in self.context.tensors.entries
                )
                if (
                    tensor.requires_grad
                    and not is_own_view
                    and (tensor.is_leaf or id(tensor) in self.context.tensors.entries)
                ):
                    self._captured.append(tensor)

    def _begin_step(self) -> None:
        context = self.context
        context.step_is_over = False
        anchors.sweep()
        context.tensors.step += 1
        step = context.tensors.step
        if step >= 8 and not step & (step - 1):  # a function may drop its pile before the end
            piles.record_piles(context)
        context.settings.on_step()

    def _untraced_graph(self, value: Value, life: Life, nodes: list[Node], region: str) -> None:
        self.context.saves.read_untraced(nodes, life)
        if not nodes:
            return
        if not private.CAN_PEEK:
            self.context.gap("This torch does not show what untraced ops have saved for backward.")
        if region or value.site == NOWHERE:
            return
        place = self.recording.sites[value.site].location
        if value.op == EARLIER_GRAPH:
            self.context.gap(
                f"A tensor used at {place} has a graph from before the trace, or from another "
                "thread. Its leaves are listed, but not its ops."
            )
        else:
            self.context.gap(
                f"A tensor used at {place} was computed out of sight (TorchScript, a transform, "
                "an extension or another thread). That part is one node."
            )

    def _note_ending(self, error: BaseException | None) -> None:
        context = self.context
        self.recording.error = "" if error is None else f"{type(error).__name__}: {error}"[:2000]
        if not isinstance(error, Exception):
            return
        if context.last_failure is None or context.last_failure[0] != id(error):
            stack = list(traceback.walk_tb(error.__traceback__))
            users = [(f, line) for f, line in stack if context.sites.is_user(f.f_code)]
            if not users:
                return
            site = context.sites.at(users[-1][0].f_code.co_filename, users[-1][1])
            context.names.scan([frame for frame, _ in reversed(users)])
            last, subjects = stack[-1][0], []
            if last is not users[-1][0]:
                for tensor in read_locals(last).values():
                    if isinstance(tensor, Tensor):
                        subjects.append(context.tensors.entry(tensor, site, False).value)
                        nonfinite.count(tensor, subjects[-1])
                context.names.scan([frame for frame, _ in reversed(users)])
            context.failure(error, site, last.f_code.co_name, subjects)
        if context.last_failure is not None:
            context.last_failure[1].fatal = True
            context.last_failure = None


_CLEARING = (Role.SET_GRAD, Role.SET_FLAG)
