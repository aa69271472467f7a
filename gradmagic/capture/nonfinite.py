"""Notices NaN and inf in forward results, and keeps the inputs that gave birth to them."""

from __future__ import annotations

import math

from torch import Tensor

from ..records import GIVEN, Value
from . import measure, ops
from .call import Call
from .context import Context


def check(
    context: Context, call: Call, tensor: Tensor, value: Value, inputs: list[Value], inherited: int
) -> None:
    """`inherited` is not zero if an input is known to hold NaN or inf."""
    info = call.info
    # Off the CPU the inputs' counts may still be on their way, so nothing can be skipped.
    if value.device in measure.IMMEDIATE_DEVICES:
        if not info.may_overflow and not inherited and not _has_constant(call):
            return
        is_plain = type(tensor) is Tensor and value.memory and value.dtype == "float32"
        if (
            is_plain
            and info.name not in ops.UNINITIALISED
            and measure.sum_is_finite(tensor, value.shape)
        ):
            return
    if info.name in ops.UNINITIALISED or not count(context, tensor, value):
        return
    if _has_constant(call):
        value.evidence = GIVEN
        return
    if not inherited:  # tensors from outside are only looked at now
        for each in call.tensors:
            entry = context.tensors.entries.get(id(each))
            if entry is not None and each is not tensor and count(context, each, entry.value):
                _mark_sources(context, entry.value)
    if not any(each.nans for each in inputs) and (value.nans or not inherited):
        data = measure.readable(tensor)
        arguments = [each for each in call.tensors if each is not tensor][:3]
        labels = ["input"] if len(arguments) == 1 else ["first input", "second", "third"]
        if data is not None:
            value.evidence = measure.offending_inputs(
                data, list(zip(labels, arguments, strict=False))
            )


def count(context: Context, tensor: Tensor, value: Value) -> bool:
    """Store the counts in the value. True if some are known to be there by now."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return False
    data = measure.readable(tensor)
    if data is None or (not value.shape and data.dim()):
        return False
    counts = measure.count_nonfinite(data)
    if isinstance(counts, Tensor):

        def deliver(numbers: list[float]) -> None:
            value.nans, value.infs = int(numbers[0]), int(numbers[1])

        context.pending.add(counts, deliver)
        context.pending.fetch_if_many()
        return False
    value.nans, value.infs = counts
    return counts != (0, 0)


def _has_constant(call: Call) -> bool:
    for each in (*call.args, *call.kwargs.values()) if call.kwargs else call.args:
        if type(each) is float and not math.isfinite(each):
            return True
    return False


def _mark_sources(context: Context, value: Value) -> None:
    """Views and copies were not looked at, so what they show was in their source already."""
    while not ops.may_overflow(value.op):
        sources = [context.recording.values.get(each) for each in value.inputs]
        floating = [each for each in sources if each and each.dtype == value.dtype]
        if len(floating) != 1:
            return
        floating[0].nans, floating[0].infs = value.nans, value.infs
        value = floating[0]
