"""Installs the mode and the patches, and steps aside where their presence would change results."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

import torch
from msgspec import Struct
from torch import nn
from torch.optim import lr_scheduler

from ..pytorch import private
from ..pytorch.ops import OpInfo, Role
from .listener import CallListener, Listener
from .mode import Mode
from .patches import Patches, weakref_without_ours

_PARAMETER = OpInfo("Parameter", Role.OP, cut="nn.Parameter()")
_VARIABLE = OpInfo("Variable", Role.OP, cut="Variable()")
_TRAIN = nn.Module.train.__code__
_SCHEDULERS = [
    each
    for each in vars(lr_scheduler).values()
    if isinstance(each, type)
    and issubclass(each, lr_scheduler.LRScheduler)
    and "step" in vars(each)
]


class _Around(Struct):
    """As `contextlib.contextmanager`, at a fraction of its cost. The generator sees no error."""

    steps: Iterator[Mode]

    def __enter__(self) -> Mode:
        return next(self.steps)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        next(self.steps, None)


class Interception:
    def __init__(
        self, listener: Listener, calls: CallListener, eager: bool, may_rest: bool
    ) -> None:
        self._listener, self._calls = listener, calls
        self._eager, self._may_rest = eager, may_rest
        self._is_resting = False  # the mode is off, and only steps and passes are heard
        self._popped = 0  # how many of the user's modes torch has put aside
        self._in_pass = False
        self._mode = Mode(calls)
        self._patches = Patches()  # lifted while compiled code runs, which would trace into them
        self._lasting = Patches()
        self._for_one_step = Patches()
        self._thread = 0
        self._unwatched_step = 0  # the optimizer for whose step the mode is off
        self._had_grad = True  # the grad mode before that step
        self._compiled: tuple[int, bool] | None = None  # its frame, and whether the mode was on

    def install(self) -> None:
        self._thread, self._compiled, self._unwatched_step = threading.get_ident(), None, 0
        self._is_resting, self._popped, self._in_pass = False, 0, False
        self._lasting.set(torch.utils, "weakref", weakref_without_ours(self._listener.swapped))
        self._lasting.when_imported(private.DYNAMO_MODULE, self._patch_dynamo)
        self._patch()
        private.insert_mode(self._mode)

    def uninstall(self) -> None:
        self._thread = 0
        private.remove_mode(self._mode)
        self._for_one_step.undo()
        self._patches.undo()
        self._lasting.undo()

    def release(self) -> None:
        self._mode.release()

    def _is_ours(self) -> bool:
        """Patches are seen by every thread, and also run where torch has the mode off."""
        return threading.get_ident() == self._thread and private.mode_is_active(self._mode)

    def _is_heard(self) -> bool:
        return threading.get_ident() == self._thread and (
            self._is_resting or private.mode_is_active(self._mode)
        )

    def rest(self, is_resting: bool) -> None:
        self._is_resting = is_resting
        if is_resting:
            private.remove_mode(self._mode)
        elif not self._popped:
            self._resume()

    def _resume(self) -> None:
        if self._thread == threading.get_ident() and not self._is_resting:
            private.insert_mode(self._mode)

    def _patch(self) -> None:
        patches, listener = self._patches, self._listener
        overrides = torch.overrides
        check = self._has_torch_function(overrides.has_torch_function)
        patches.set(overrides, "has_torch_function", check)
        patches.add(private.script_builtins(), id(check), "aten::has_torch_function")
        patches.set(
            overrides, private.POP_MODE, self._pop_mode(getattr(overrides, private.POP_MODE))
        )
        new_parameter = nn.Parameter.__new__
        patches.set(nn.Parameter, "__new__", staticmethod(self._rewrap(_PARAMETER, new_parameter)))
        variable = type(torch.autograd.Variable)
        patches.set(variable, "__call__", self._rewrap(_VARIABLE, type.__call__))
        for owner, name, then in [
            (torch.inference_mode, "__enter__", listener.inference_entered),
            (torch.optim.Optimizer, "add_param_group", listener.optimizer_made),
            (nn.Module, "__init__", listener.module_made),
            (torch.cuda.CUDAGraph, "replay", listener.graph_replayed),
            (BaseProcess, "start", listener.process_started),
            (torch.amp.GradScaler, "unscale_", listener.scaler_unscaled),
            *((each, "step", listener.scheduler_stepped) for each in _SCHEDULERS),
        ]:
            patches.set(owner, name, self._notify(getattr(owner, name), then))
        patches.set(nn.Module, "train", self._train(nn.Module.train))
        patches.set(torch.amp.GradScaler, "step", self._scaler_step(torch.amp.GradScaler.step))
        for name in ("capture_begin", "capture_end"):
            patches.set(torch.cuda.CUDAGraph, name, self._graph_capture(name))
        if (base := private.function_base()) is not None:
            patches.set(base, "apply", classmethod(self._function_apply(base)))
        optimizer, profile = torch.optim.Optimizer, torch.autograd.profiler.record_function
        patches.set(optimizer, "zero_grad", self._zero_grad(optimizer.zero_grad))
        patches.set(profile, "__exit__", self._profile_exit(profile.__exit__))
        before, after = private.optimizer_hooks()
        patches.add(before, self, self._before_step_hooks)
        patches.add(after, self, self._after_step)
        if self._may_rest:
            run = getattr(torch.autograd, private.RUN_BACKWARD)
            patches.set(torch.autograd, private.RUN_BACKWARD, self._run_backward(run))
            patches.set(torch.amp.GradScaler, "scale", self._scale(torch.amp.GradScaler.scale))

    def _run_backward(self, original: Any) -> Any:
        def run_backward(roots: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not self._is_resting or self._in_pass or threading.get_ident() != self._thread:
                return original(roots, *args, **kwargs)
            try:
                self._in_pass = True
                result = original(roots, *args, **kwargs)
            finally:
                self._in_pass = False
            self._listener.pass_ran(roots, sys._getframe(1))
            return result

        return run_backward

    def _scale(self, original: Any) -> Any:
        @functools.wraps(original)
        def scale(scaler: Any, outputs: Any) -> Any:
            __tracebackhide__ = True
            if self._is_resting and threading.get_ident() == self._thread:
                self._listener.loss_is_scaled(outputs)
            return original(scaler, outputs)

        return scale

    def _notify(self, original: Any, then: Any) -> Any:
        @functools.wraps(original)
        def method(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            result = original(instance, *args, **kwargs)
            if self._is_heard():
                then(instance, sys._getframe(1))
            return result

        return method

    def _train(self, original: Any) -> Any:
        @functools.wraps(original)
        def train(module: Any, mode: bool = True) -> Any:
            __tracebackhide__ = True
            frame = sys._getframe(1)
            if frame.f_code is not _TRAIN and self._is_heard():  # else its parent has told
                self._listener.mode_will_switch(module, mode is True, frame)
            return original(module, mode)

        return train

    def _scaler_step(self, original: Any) -> Any:
        @functools.wraps(original)
        def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            result = original(scaler, optimizer, *args, **kwargs)
            if self._is_heard() and self._calls.watching:
                self._listener.scaler_stepped(optimizer, sys._getframe(1))
            return result

        return step

    def _graph_capture(self, name: str) -> Any:
        original = getattr(torch.cuda.CUDAGraph, name)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if threading.get_ident() != self._thread:
                return original(*args, **kwargs)
            self._listener.before_graph_capture()
            try:
                return original(*args, **kwargs)
            finally:
                if not torch.cuda.is_current_stream_capturing():
                    self._listener.after_graph_capture()

        return method

    def _rewrap(self, info: OpInfo, original: Any) -> Any:
        @functools.wraps(original)
        def construct(kind: type, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            result = original(kind, *args, **kwargs)
            if self._is_ours():
                self._calls.rewrapped(info, args, kwargs, result, sys._getframe(1))
            return result

        return construct

    def _function_apply(self, base: type) -> Any:
        built_in = inspect.getattr_static(base, "apply")

        def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            original = built_in.__get__(None, function)
            if not self._is_ours():
                return original(*args, **kwargs)
            return self._calls.apply(function, original, args, kwargs, sys._getframe(1))

        return apply

    def _has_torch_function(self, original: Any) -> Any:
        """torch's attention modules, for some, leave their fused path under any mode."""

        def has_torch_function(arguments: Any) -> Any:
            return self._unwatched(original, arguments) if self._is_ours() else original(arguments)

        return has_torch_function

    def _pop_mode(self, original: Any) -> Any:
        """An interrupt can leave torch's generator to put the mode back after the trace's end."""

        def pop_mode() -> Any:
            if private.top_mode() is self._mode:
                return _Around(self._aside())
            is_ours = self._is_resting and threading.get_ident() == self._thread
            return self._under(original()) if is_ours else original()

        return pop_mode

    @contextlib.contextmanager
    def _under(self, popping: Any) -> Iterator[Any]:
        """If a rest ends meanwhile, the mode waits until the user's are back in their places."""
        try:
            self._popped += 1
            with popping as mode:
                yield mode
        finally:
            self._popped -= 1
            if not self._popped:
                self._resume()

    def _aside(self) -> Iterator[Mode]:
        try:
            yield private.pop_mode()
        finally:
            self._resume()

    def _before_step_hooks(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """The user's hooks may yet change the gradients, so ours goes behind them."""
        __tracebackhide__ = True
        own = private.own_step_hooks(optimizer)
        if own or len(private.optimizer_hooks()[0]) > 1:
            if self._is_heard():
                self._for_one_step.add(own, self, self._before_step)
            return None
        return self._before_step(optimizer, args, kwargs, 2)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any, depth: int = 1) -> Any:
        __tracebackhide__ = True
        if not self._is_heard() or not self._calls.watching:
            return None
        changed = self._listener.before_step(optimizer, args, kwargs, sys._getframe(depth))
        if not self._is_resting and _runs_only_torch(optimizer, args, kwargs):
            self._unwatched_step, self._had_grad = id(optimizer), torch.is_grad_enabled()
            private.remove_mode(self._mode)
        return changed

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._unwatched_step == id(optimizer) and threading.get_ident() == self._thread:
            self._end_unwatched_step()
        if self._is_heard():
            self._for_one_step.undo()
            self._listener.after_step(optimizer)

    def _end_unwatched_step(self) -> None:
        if self._unwatched_step:
            self._unwatched_step = 0
            private.insert_mode(self._mode)

    def _profile_exit(self, original: Any) -> Any:
        """A step that raises runs no hook, but it does leave its profiler range."""

        def leave(profile: Any, kind: Any, *error: Any) -> Any:
            if kind is not None and threading.get_ident() == self._thread:
                self._for_one_step.undo()
                if self._unwatched_step:  # an interrupt can land in the step's own clean-up
                    private.set_grad_mode(self._had_grad)
                self._end_unwatched_step()
            return original(profile, kind, *error)

        return leave

    def _zero_grad(self, original: Any) -> Any:
        @functools.wraps(original)
        def zero_grad(optimizer: Any, set_to_none: bool = True) -> Any:
            __tracebackhide__ = True
            if self._is_resting or not (set_to_none and self._is_ours() and self._calls.watching):
                return original(optimizer, set_to_none)
            self._listener.before_clearing(optimizer, sys._getframe(1))
            return self._unwatched(original, optimizer, set_to_none)

        return zero_grad

    def _unwatched(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            private.remove_mode(self._mode)
            return function(*args, **kwargs)
        finally:
            if self._thread:
                private.insert_mode(self._mode)

    def _patch_dynamo(self, module: ModuleType) -> None:
        """Dynamo guards on the mode stack and traces what is on it, so compiled code gets none."""
        if self._eager:
            self._lasting.set(module, private.DYNAMO_STANCE, module.DynamoStance("force_eager"))
        original = getattr(module, private.DYNAMO_SWITCH, None)
        if original is None:
            self._listener.gap(
                f"This torch has no {private.DYNAMO_SWITCH}, so compiled functions may recompile."
            )
            return

        def switch(callback: Any) -> Any:
            # A compiled function calls this once on the way in and once on the way out.
            if (callback is not None or self._compiled) and threading.get_ident() == self._thread:
                frame = sys._getframe(1)
                if self._compiled is None:
                    if frame.f_code.co_name == "compile_wrapper":
                        self._enter_compiled(frame)
                elif self._compiled[0] == id(frame):
                    self._leave_compiled()
            return original(callback)

        self._lasting.set(module, private.DYNAMO_SWITCH, switch)

    def _enter_compiled(self, frame: Any) -> None:
        self._listener.before_compiled(frame)
        self._compiled = id(frame), private.remove_mode(self._mode)
        self._patches.undo()

    def _leave_compiled(self) -> None:
        assert self._compiled is not None
        (_, had_mode), self._compiled = self._compiled, None
        self._listener.after_compiled()
        self._patch()
        if had_mode:
            private.insert_mode(self._mode)


def _runs_only_torch(optimizer: Any, args: Any, kwargs: Any) -> bool:
    """Without a closure, torch's optimizers run none of the user's code, and thousands of ops."""
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))
    return type(optimizer).__module__.startswith("torch.optim.") and not has_closure
