"""The recorder: routes each intercepted call to its watcher, and owns start and stop."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

from torch import Tensor, is_grad_enabled
from torch.nn.utils import clip_grad

from . import journal as limits
from .intercept.interception import Interception
from .journal import Journal, Settings
from .pytorch import anchors, private
from .pytorch.ops import OpInfo, Role
from .pytorch.private import hiding, in_functorch, in_jit_trace, no_modes
from .tensors.call import Call
from .tensors.identity import tensors_in
from .watch import ending, piles
from .watch.attributes import Attributes
from .watch.backward import Backward
from .watch.echoes import Repeat
from .watch.episodes import Episodes
from .watch.forward import Forward
from .watch.functions import Functions
from .watch.glances import Glances
from .watch.modes import Modes
from .watch.optimizers import Optimizers
from .watch.probes import Probes
from .watch.regions import Regions
from .watch.updates import Updates

_OP = Role.OP
_CLIPPING = vars(clip_grad)
_CROWDED = 25_000  # values


class Recorder:
    """Only the innermost running recorder watches; the others wait for it."""

    _running: ClassVar[list[Recorder]] = []

    def __init__(self, settings: Settings) -> None:
        journal = self.journal = Journal(settings)
        self.recording = journal.recording
        self.recording.gaps += private.missing_features()
        self.watching = True
        self._waits_for_capture = False
        self._thread = 0
        self._restore_switch: Callable[[], object] = bool
        self._crowded_at = min(_CROWDED, limits.OP_LIMIT)
        self._hidden: Callable[[], Any] = no_modes
        self._captured: list[Tensor] | None = None  # set inside a custom Function's forward
        probes, self._updates, self._modes = Probes(journal), Updates(journal), Modes(journal)
        self.episodes = Episodes(journal, probes)
        forward = self._forward = Forward(journal, probes, self._updates, self._begin_step)
        self._echoes, self._echoed = forward.echoes, journal.tensors.echoes
        attributes = self._attributes = Attributes(journal, forward)
        backward = self._backward = Backward(
            journal, forward, attributes, probes, self.episodes.begin_round
        )
        self._functions = Functions(journal, forward)
        self.optimizers = Optimizers(journal, self._updates)
        self._regions = Regions(journal)
        self._interception = Interception(self, settings.eager, settings.every > 1)
        self._glances = Glances(
            journal, backward, self.optimizers, self._updates, self._modes, self._interception.rest
        )
        self._samples = settings.every > 1
        journal.names.on_optimizer = self.optimizers.note
        journal.tensors.on_untraced_graph = self._regions.untraced_graph
        self._begin: dict[Role, Callable[..., Call | None]] = {
            Role.BACKWARD: backward.begin,
            Role.GET_GRAD: self._begin_grad_read,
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
            self.journal.sites.opener, self._thread = opener, threading.get_ident()
            self._restore_switch = private.remember_mode_switch()
            running.append(self)
            if len(running) > 1:
                running[-2].journal.gap("What ran inside a nested trace is in that trace only.")
                running[-2]._interception.uninstall()
                running[-2]._glances.restart()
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
            self._glances.restart()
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
        journal = self.journal
        self.optimizers.inside, self._captured = False, None
        with journal.unseen():  # apart, as the device may have failed for good
            journal.pending.fetch()
            journal.leaf_copies.settle()
        with journal.unseen():
            self._glances.book()
            self._updates.settle()
            self._modes.settle()
            journal.pending.fetch()
            journal.names.before_op(None)
            self.recording.bindings.clear()  # those of a file that has ended are out of date
            journal.names.scan(frames)
            ending.record_ending(journal, error)
            journal.door.hazards.settle(final=True)
            journal.ledger.find_holders(journal.names.reachable(frames))
            piles.record_piles(journal, [])

    def gradients(self) -> dict[int, Tensor]:
        with self.journal.unseen():
            self.journal.leaf_copies.settle()
        return self.journal.kept.gradients()

    def final_gradients(self) -> dict[int, Tensor]:
        """The kept gradients, off the accelerator."""
        moved = {}
        with self.journal.unseen():
            moved = {key: each.cpu() for key, each in self.gradients().items()}
        return moved

    def release(self) -> None:
        self._restore_switch()
        self._restore_switch = bool
        self.journal.release()
        anchors.sweep()
        self.journal.settings = Settings()
        self.optimizers.release()
        self._updates.release()
        self._modes.release()
        self._interception.release()

    def forget_dropped(self) -> None:
        """After steps were dropped from the recording, let go of what served only them."""
        tensors = self.journal.tensors
        for number in [n for n, origin in tensors.origins.items() if origin.life() is None]:
            del tensors.origins[number]
        for number in tensors.leaf_tensors.keys() - self.recording.leaves.keys():
            del tensors.leaf_tensors[number]
            self.journal.ledger.forget(number)
            self._attributes.roots_of.pop(number, None)
            self.journal.learning.updates.pop(number, None)
        self._updates.forget_dropped()
        self._echoes.forget()

    def live_leaves(self) -> set[int]:
        return {n for n, entry in self.journal.tensors.leaf_tensors.items() if entry() is not None}

    def before(
        self, info: OpInfo, func: Any, args: Any, kwargs: Any, frame: FrameType,
        may_echo: bool = True,
    ) -> Any:  # fmt: skip
        role = info.role
        if not self.watching or (
            (self.optimizers.inside or role is not _OP) and self._is_routine(role, args, frame)
        ):
            return None
        try:
            key = None
            if may_echo and info.may_echo and self._captured is None:
                if not is_grad_enabled():
                    key = self._echoes.key(info, args, kwargs, frame, self._forward.no_grad_site)
                elif self._echoed and args and id(args[0]) in self._echoed:
                    key = self._echoes.key(info, args, kwargs, frame, None)
                if key and (original := self._echoes.originals.get(key)):
                    if self.journal.names.last is not None:
                        with self.journal.unseen():
                            self.journal.names.before_op(self.journal.sites.locate(frame))
                    return Repeat(original, info, func, args, kwargs, frame)
            self._hidden = hiding()
            with self._hidden():
                if self._captured is not None or in_functorch() or in_jit_trace():
                    return self._note_hidden(args, kwargs)
                if role is _OP:
                    return self._forward.begin(info, func, args, kwargs, frame, key)
                if role is Role.GRAD_MODE:
                    return self._attributes.grad_mode_is_set(args[0], frame)
                begin: Callable[..., Call | None] = self._begin.get(role) or self._forward.begin
                return begin(info, func, args, kwargs, frame)
        except Exception as error:
            self._backward.abandon()
            self.journal.fault(error)
            return None

    def _is_routine(self, role: Role, args: Any, frame: FrameType) -> bool:
        """The inside of a `step` or a `zero_grad` is not recorded call by call."""
        if self.optimizers.inside and self.optimizers.is_inside(frame):
            if not self.journal.sites.is_user(frame.f_code):
                return True
            if role is not Role.GET_GRAD:  # the user's own optimizer may keep a .grad
                with self.journal.unseen():
                    self._attributes.note_gradient_use(args, frame)
                return True
        if role in _CLEARING and frame.f_code.co_name == "zero_grad":
            if role is Role.SET_GRAD:
                with self.journal.unseen():
                    self._attributes.zero_grad(args[0], frame)
            return True
        return False

    def _begin_grad_read(
        self, info: OpInfo, func: Any, args: Any, kwargs: Any, frame: FrameType
    ) -> Call | None:
        call = self._forward.begin(info, func, args, kwargs, frame)
        if call is not None and frame.f_globals is _CLIPPING:
            self.optimizers.routine.clips(args[0], call.where.spot.index)
        return call

    def after(self, call: Any, result: Any) -> None:
        try:
            if type(call) is Repeat and (
                self._echoes.takes(call, result) or (call := self._in_full(call)) is None
            ):
                return
            with self._hidden():
                self._finish[call.info.role](call, result)
        except Exception as error:
            self.journal.fault(error)
        if len(self.recording.values) > self._crowded_at:
            self._make_room(call.where.spot.index)
        if self._samples and call.info.role is Role.BACKWARD and self.recording.passes:
            with self.journal.unseen():
                self._glances.pass_was_watched(self.recording.passes[-1])

    def _in_full(self, repeat: Repeat) -> Any:
        return self.before(
            repeat.info, repeat.func, repeat.args, repeat.kwargs, repeat.frame, False
        )

    def _make_room(self, site: int) -> None:
        journal, recording = self.journal, self.recording
        if self._backward.current is None and self._captured is None:
            with journal.unseen():
                tensors = journal.tensors
                entries: list[Any] = [*tensors.entries.values(), *tensors.echoes.values()]
                waiting = (value for recent in journal.escapes.waiting.values() for value in recent)
                journal.settings.on_crowded(
                    [*(e.value.id for e in entries), *(v.id for v in waiting)]
                )
                self.forget_dropped()
        size = len(recording.values)
        self._crowded_at = min(max(_CROWDED, 4 * size), limits.OP_LIMIT)
        if size > limits.OP_LIMIT * 0.9:
            self.watching = False
            journal.gap(
                f"Recording stopped at {recording.sites[site].location}, with {size:,} tensors in "
                "a few steps. The rest of the code ran unwatched."
            )

    def failed(self, call: Any, error: BaseException) -> None:
        with self.journal.unseen():
            if type(call) is Repeat and (call := self._in_full(call)) is None:
                return
            watcher = self._backward if call.info.role is Role.BACKWARD else self._forward
            watcher.failed(call, error)

    def apply(self, function: type, original: Any, args: Any, kwargs: Any, frame: FrameType) -> Any:
        """A custom Function's `apply`."""
        __tracebackhide__ = True
        call = self.before(OpInfo(function.__name__, _OP), original, args, kwargs, frame)
        if call is None:
            return original(*args, **kwargs)
        with self.journal.unseen():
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
        with self.journal.unseen():
            self._functions.finish(call, function, result, captured)
        return result

    def rewrapped(
        self, info: OpInfo, args: Any, kwargs: Any, result: Any, frame: FrameType
    ) -> None:
        call = self.before(info, None, args, kwargs, frame)
        if call is not None and isinstance(result, Tensor):
            with self.journal.unseen():
                self._attributes.rewrapped(call, result)

    def inference_entered(self, mode: Any, frame: FrameType) -> None:
        with self.journal.unseen():
            self._forward.inference_site = self.journal.sites.index(frame)

    def optimizer_made(self, optimizer: Any, frame: FrameType) -> None:
        with self.journal.unseen():
            self.optimizers.note(optimizer, site=self.journal.sites.index(frame))
        self._glances.restart()

    def module_made(self, module: Any, frame: FrameType) -> None:
        with self.journal.unseen():
            self.journal.names.module_made(module, self.journal.sites.index(frame))

    def mode_will_switch(self, module: Any, to_training: bool, frame: FrameType) -> None:
        with self.journal.unseen():
            # Whether that was for an evaluation shows only in the ops that follow.
            if self._modes.will_switch(module, to_training, frame):
                self._glances.restart()

    def scheduler_stepped(self, scheduler: Any, frame: FrameType) -> None:
        with self.journal.unseen():
            record = self.optimizers.note(scheduler.optimizer)
            self.optimizers.routine.scheduled(scheduler, record, frame)

    def scaler_unscaled(self, scaler: Any, frame: FrameType) -> None:
        self.optimizers.routine.unscaled(scaler)

    def scaler_stepped(self, optimizer: Any, frame: FrameType) -> None:
        with self.journal.unseen():
            if skipped := self.optimizers.scaler_stepped(optimizer, frame):
                self._glances.step_was_skipped(skipped)

    def loss_is_scaled(self, loss: Any) -> None:
        self._glances.loss_is_scaled(loss)

    def pass_ran(self, roots: Any, frame: FrameType) -> None:
        if self.watching:
            self._glances.pass_ran(roots, frame)

    def swapped(self, tensor: Tensor) -> None:
        """The object is about to get another tensor's contents."""
        with self.journal.unseen():
            self.journal.door.look()
        if (entry := self.journal.tensors.entries.get(id(tensor))) is not None:
            entry.flag = None  # type: ignore[assignment]

    def before_graph_capture(self) -> None:
        """A kernel of ours would become part of a CUDA graph, and a wait would end its capture."""
        if self.watching:
            with self.journal.unseen():
                self.journal.pending.fetch()
            self.watching, self._waits_for_capture = False, True
            self.graph_replayed(None, None)

    def after_graph_capture(self) -> None:
        if self._waits_for_capture:
            self.watching, self._waits_for_capture = True, False

    def graph_replayed(self, graph: Any, frame: FrameType | None) -> None:
        self.journal.gap("What a CUDA graph runs was not recorded.")

    def process_started(self, process: Any, frame: FrameType) -> None:
        with self.journal.unseen():
            self._regions.process_started(frame)

    def before_compiled(self, frame: FrameType) -> None:
        with self.journal.unseen():
            self._regions.before_compiled(frame)

    def after_compiled(self) -> None:
        with self.journal.unseen():
            self._regions.after_compiled()

    def before_step(self, optimizer: Any, args: Any, kwargs: Any, frame: FrameType) -> Any:
        __tracebackhide__ = True
        if self.optimizers.is_nested(frame):
            return None
        if self._glances.is_resting:
            changed = self._glances.before_step(optimizer, args, kwargs, frame)
            if self._glances.is_resting:
                return changed
        return self.optimizers.before_step(optimizer, args, kwargs, frame)

    def after_step(self, optimizer: Any) -> None:
        if self._glances.is_resting:
            self._glances.after_step(optimizer)
        elif (step := self.optimizers.after_step(optimizer)) is not None and self._samples:
            self._glances.step_was_watched(optimizer, step)

    def before_clearing(self, optimizer: Any, frame: FrameType) -> None:
        self.optimizers.before_clearing(optimizer, frame)

    def gap(self, sentence: str) -> None:
        self.journal.gap(sentence)

    def _note_hidden(self, args: Any, kwargs: Any) -> None:
        if in_functorch():
            self.journal.gap("What ran inside torch.func transforms was not recorded.")
        elif self._captured is not None:
            for tensor in tensors_in([args, list(kwargs.values())], []):
                # Views that forward takes of its inputs claim to require grad too.
                is_own_view = private.base_of(tensor) is not tensor and (
                    id(tensor) not in self.journal.tensors.entries
                )
                if (
                    tensor.requires_grad
                    and not is_own_view
                    and (tensor.is_leaf or id(tensor) in self.journal.tensors.entries)
                ):
                    self._captured.append(tensor)

    def _begin_step(self, frames: list[FrameType]) -> None:
        journal = self.journal
        journal.step_is_over = False
        self._updates.settle()
        self._modes.settle()
        self._echoes.forget()
        anchors.sweep()
        journal.tensors.step += 1
        step = journal.tensors.step
        if step >= 8 and not step & (step - 1):  # a function may drop its pile before the end
            piles.record_piles(journal, frames)
        journal.settings.on_step()


_CLEARING = (Role.SET_GRAD, Role.SET_FLAG)
