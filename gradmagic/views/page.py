"""The report as one page that works offline."""

from __future__ import annotations

import html

from ..report import Report
from . import text


def render(report: Report) -> str:
    return f"<!doctype html><meta charset=utf-8><pre>{html.escape(text.render(report))}</pre>"
