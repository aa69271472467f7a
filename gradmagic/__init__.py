"""The gradient debugger for PyTorch notebooks. Start with `%load_ext gradmagic`."""

from __future__ import annotations

from typing import Any

from .records import Finding, GradientError, Location
from .result import Trace, load
from .session import last, trace

__all__ = ["Finding", "GradientError", "Location", "Trace", "last", "load", "trace"]


def load_ipython_extension(shell: Any) -> None:
    from .notebook import magic

    magic.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from .notebook import magic

    magic.unload(shell)
