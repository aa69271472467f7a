"""One running trace: the recorder, the rules over its latest steps, and the Trace that it fills."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from types import FrameType, TracebackType
from typing import Any

from . import window
from .capture.intercept.tracebacks import drop_our_frames
from .capture.journal import Settings
from .capture.recorder import Recorder
from .capture.source.frames import frame_of
from .capture.source.texts import Cells
from .graph.flow import Flow
from .notebook import cells
from .options import DEFAULT_BUDGET_MIB, Options, make_options
from .records import Finding, GradientError
from .report.findings import Findings
from .result import Trace, latest
from .rules.names import Names

# The rules run, and old steps are dropped, after this many steps or new values.
_WINDOW_STEPS = 48
_WINDOW_VALUES = 20_000


def last() -> Trace:
    """The latest trace of this process."""
    if latest.traced is None:
        raise LookupError("Nothing has been traced yet. Use %%gradtrace or gradmagic.trace().")
    return latest.traced


class Session:
    def __init__(
        self, options: Options, known_cells: Cells | None = None, own_code: tuple[str, ...] = ()
    ) -> None:
        self.options = options
        self.on_step: Callable[[], None] | None = None
        self._found: list[Finding] | None = None
        settings = Settings(
            options.keep,
            int(options.budget * 2**20),
            options.verify,
            known_cells,
            options.eager,
            own_code,
            options.every,
        )
        settings.on_step = self._step_began
        settings.on_crowded = self._drop_unused
        settings.on_nan = self._stop_on_nan if options.stop_on_nan else None
        self._recorder = Recorder(settings)
        self.recording = self._recorder.recording
        self.trace = Trace(self.recording, options, self._recorder.gradients)
        self.trace._catch_up = self._recorder.count_unwatched
        self._window = (0, 0)  # the step and the number of values at which it began
        self._closed = False
        self._frames: list[FrameType] = []

    def start(self, opener: FrameType | None, namespace: dict[str, Any] | None = None) -> None:
        """The top-level variables are the opener's, or the namespace if no frame runs yet."""
        self._frames = [opener or frame_of(namespace or {})]
        self._recorder.start(opener)

    def begin_episode(self, replaces_round: bool) -> None:
        """Call it before `start`, for each cell of a notebook that is followed as a whole."""
        self._recorder.calls.episodes.begin(replaces_round)
        self._found = None

    def so_far(self) -> Trace:
        """The trace, brought up to date while it runs."""
        self._recorder.take_stock(None, self._frames)
        self.trace._outdate()
        return self.trace

    def look_at(self, namespace: dict[str, Any]) -> None:
        """Take the final names from here, for a script that had no variables at the start."""
        self._frames = [frame_of(namespace)]

    def pause(self, error: BaseException | None = None) -> None:
        """Stop watching and bring the trace up to date. `start` goes on with the same trace."""
        self._recorder.pause()
        self._recorder.take_stock(error, self._frames)
        self._frames = []
        self.trace._outdate()
        latest.traced, latest.loaded = self.trace, None

    def stop(self, error: BaseException | None = None) -> None:
        try:
            self.pause(error)
        finally:
            self.close()

    def close(self) -> None:
        """Let go of everything but the trace."""
        try:
            self._recorder.pause()
            if not self._closed:
                self.trace._finish(self._recorder.final_gradients())
        finally:
            self._closed, self.on_step, self.trace._catch_up = True, None, bool
            self._recorder.release()

    def findings_so_far(self) -> list[Finding]:
        """As of the last window, so that asking often costs nothing."""
        found = self._found
        return list(self.trace._report_as_booked().findings) if found is None else found

    def _step_began(self) -> None:
        step, size = self._recorder.journal.tensors.step, len(self.recording.values)
        steps, values = step - self._window[0], size - self._window[1]
        if steps >= _WINDOW_STEPS or (values >= _WINDOW_VALUES and steps > window.LAST_STEPS):
            self._close_window(step)
        if self.on_step is not None:
            self.on_step()

    def _close_window(self, step: int) -> None:
        recorder, flow = self._recorder, Flow(self.recording)
        recorder.journal.pending.fetch()
        judged = Findings(flow, self.options.ignore, recorder.journal.fault)
        self._found = [each.finding for each in judged.reported]
        pinned = [step for each in judged.diagnosis.problems for step in each.steps]
        pinned += [each.step for each in judged.diagnosis.flow.passes[: window.FIRST_STEPS]]
        window.compact(flow, step, pinned, recorder.live_leaves(), recorder.journal.kept.present())
        recorder.calls.forget_dropped()
        self._window = step, len(self.recording.values)

    def _drop_unused(self, live: list[int]) -> None:
        self._recorder.journal.pending.fetch()
        window.thin_out(Flow(self.recording), live)
        self._window = self._window[0], min(self._window[1], len(self.recording.values))

    def _stop_on_nan(self, name: str, unwatched: int) -> None:
        __tracebackhide__ = True
        passes = self.recording.passes
        when = Names(Flow(self.recording)).when(passes[-1]) if passes else ""
        when = f" in iteration {unwatched:,}" if unwatched else when
        more = "what to do next" if unwatched else "where it came from"
        raise GradientError(
            f"Stopped before the optimizer's step{when}: the gradient of {name} has NaN or inf. "
            f"The weights are as they were; the report says {more}.",
            self.trace,
        )


class Tracing:
    """What `gradmagic.trace` returns."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._session: Session | None = None

    def __enter__(self) -> Trace:
        if self._session is not None:
            raise RuntimeError("This trace is already running. Call gradmagic.trace() again.")
        session = self._session = Session(self._options, cells.of_running_shell())
        try:
            opener = sys._getframe(1)
            while opener.f_back is not None and opener.f_globals.get("__name__") == "contextlib":
                opener = opener.f_back
            session.start(opener)
            return session.trace
        except BaseException:
            self._session = None
            session.close()
            raise

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        session = self._session
        assert session is not None
        try:
            drop_our_frames(error)
            session.stop(error)
        except KeyboardInterrupt:
            session.close()
            raise
        finally:
            self._session = None
        if error is None and (failure := session.trace._gate()) is not None:
            raise failure


def trace(
    *,
    ignore: str | Iterable[str] = (),
    fail_on: str | None = None,
    stop_on_nan: bool = False,
    keep: str | Iterable[str] = (),
    verify: bool = False,
    budget: float = DEFAULT_BUDGET_MIB,
    eager: bool = False,
    every: int = 1,
) -> Tracing:
    """Trace a `with` block and give its Trace. Prints nothing, and needs no IPython.

    ignore: rules to drop.
    fail_on: "error", "warning" or "note"; raise GradientError at the end for a finding this severe.
    stop_on_nan: raise GradientError before an optimizer applies a NaN or inf gradient.
    keep: names whose gradients are kept in full, whatever the budget.
    verify: also check custom autograd.Functions numerically. This reruns them.
    budget: MiB for kept gradients.
    eager: run compiled code eagerly, so that its inside is seen.
    every: watch the first steps and then every Nth in full. Of the rest, only loss and norm.
    """
    return Tracing(make_options(ignore, fail_on, stop_on_nan, keep, verify, budget, eager, every))
