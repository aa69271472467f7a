"""`python -m gradmagic [options] script.py [args]`: run a script and print its report."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from . import files, ranks
from .options import Options, Parser, options_from
from .records import GradientError
from .session import Session
from .views import text

_OURS = os.path.dirname(__file__) + os.sep


def main(argv: Sequence[str] | None = None) -> int:
    """0 if all went well, 1 for `--fail-on` or a failed script, 2 for misuse."""
    parser = Parser("python -m gradmagic", "Run a script and report on its gradients.", True)
    parser.add_argument("--save", metavar="PATH", help="write a .gradtrace, .html or .json file")
    parser.add_argument("script")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="passed to the script")
    try:
        given = parser.parse_args(argv)
        options = options_from(given)
        if not Path(given.script).is_file():
            raise ValueError(f"there is no script {given.script}")
        if given.save:
            files.check_target(given.save)
    except (ValueError, OSError) as error:
        print(f"{parser.format_usage()}{parser.prog}: error: {error}", file=sys.stderr)
        return 2

    group = ranks.Group.from_environment()
    # The script may change the working directory.
    target = given.save and Path(given.save).expanduser().absolute()
    with group.finishing_despite_torchrun():
        session, failed = _run(given.script, given.args, options, group)
        trace = session.trace
        if target:
            try:
                trace.save(group.own_path(target))
            except OSError as error:
                print(f"gradmagic: could not save the trace: {error}", file=sys.stderr)
                failed = True
        if not given.quiet:
            colour = text.wants_colour(sys.stdout)
            sys.stdout.flush()
            report = (
                group.combine(trace._report, colour)
                if group.size > 1
                else text.render(trace._report, colour)
            )
            if report:
                print(f"\n{report}", flush=True)
    gate = session.gate()
    if gate is not None and given.quiet:
        print(f"GradientError: {gate}", file=sys.stderr)
    return int(failed or gate is not None)


def _run(
    script: str, args: list[str], options: Options, group: ranks.Group
) -> tuple[Session, bool]:
    """Run the script as Python would, and say whether it failed."""
    sys.argv = [script, *args]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    session = Session(options)
    namespace: dict[str, object] = {}
    error: BaseException | None = None
    session.start(None)
    try:
        namespace = runpy.run_path(os.path.abspath(script), run_name="__main__")
    except BaseException as raised:
        error = raised
    finally:
        group.stop_listening()
        session.look_at(namespace)
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        session.stop(None if is_clean_exit else error)
    if error is not None and not is_clean_exit:
        _show(error)
    return session, error is not None and not is_clean_exit


def _show(error: BaseException) -> None:
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int):
            print(error.code, file=sys.stderr)
    elif isinstance(error, GradientError):
        print(f"GradientError: {error}", file=sys.stderr)
    else:
        shown = traceback.TracebackException.from_exception(error)
        shown.stack[:] = [
            frame
            for frame in shown.stack
            if not frame.filename.startswith(_OURS) and "runpy" not in frame.filename
        ]
        print("".join(shown.format()), end="", file=sys.stderr)
