"""Numbers about tensors. Callers have switched the user's modes off."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..records import Value
from . import private

# Elsewhere, reading a number waits for the device, so statistics are fetched in batches.
IMMEDIATE_DEVICES = {"cpu"}
_TINY = 32  # up to here, Python's arithmetic beats a call into torch
_BATCH = 4096
_subclass_is_opaque = functools.lru_cache(64)(private.dispatches_in_python)


def readable(tensor: Tensor) -> Tensor | None:
    """The tensor's numbers as an ordinary dense tensor, if they can be read without effects."""
    kind = type(tensor)
    if kind is not Tensor and kind is not torch.nn.Parameter and _subclass_is_opaque(kind):
        local = private.local_part(tensor)
        return None if local is tensor else readable(local)
    if tensor.is_nested or tensor.is_quantized:
        return None
    try:
        if tensor.data_ptr():
            return tensor
    except RuntimeError:  # it has no storage of its own
        pass
    if tensor.is_meta or private.is_wrapped(tensor):
        return None
    if tensor.layout is not torch.strided:
        if tensor.is_mkldnn:
            return None
        plain = tensor.detach()
        return (plain.coalesce() if plain.is_sparse else plain).values()
    return None if tensor.numel() else tensor


def has_memory(tensor: Tensor) -> bool:
    """False once sharding code has freed the storage under a tensor; reading it would crash."""
    try:
        return tensor.data_ptr() != 0
    except RuntimeError:
        return False


def is_immediate(tensor: Tensor) -> bool:
    return ("cpu" if tensor.is_cpu else tensor.device.type) in IMMEDIATE_DEVICES


def _wide(tensor: Tensor) -> Tensor:
    plain = tensor.detach()
    if plain.is_complex():
        plain = torch.view_as_real(plain.resolve_conj())
    return plain.float() if plain.element_size() < 4 else plain


def _careful_norm(tensor: Tensor) -> Tensor:
    """A norm that neither overflows nor underflows, with no wait for the device."""
    wide = _wide(tensor)
    top = wide.abs().max()
    usable = (top > 0) & top.isfinite()
    scaled = torch.linalg.vector_norm(wide / torch.where(usable, top, 1.0))
    exact = wide.dtype if wide.device.type == "mps" else torch.float64
    return torch.where(usable, scaled.to(exact) * top.to(exact), top.to(exact))


def tiny_norm(tensor: Tensor, value: Value) -> float | None:
    """The norm of a short vector on the CPU, or None where `norm` has to be asked."""
    shape = value.shape
    if len(shape) != 1 or shape[0] > _TINY or value.device not in IMMEDIATE_DEVICES:
        return None
    try:
        result = math.hypot(*tensor.tolist()) if type(tensor) is Tensor else math.nan
    except (RuntimeError, TypeError):  # batched, sparse or complex
        return None
    return result if result < math.inf else None


def norm(tensor: Tensor) -> float | Tensor | None:
    """The 2-norm: exactly 0, NaN or inf only if the elements are. Off the CPU, still a tensor."""
    data = readable(tensor)
    if data is None:
        return None
    size = data.numel()
    if not size:
        return 0.0
    if not is_immediate(data):
        return _careful_norm(data)
    if data.dtype is torch.float32 or data.dtype is torch.float64:
        if size == 1:
            return abs(data.item())
        if data.requires_grad:
            data = data.detach()
    else:
        data = _wide(data)
    is_flat = data.is_contiguous() or (data.dim() == 2 and (data := data.t()).is_contiguous())
    if is_flat and not private.in_autocast():
        flat = data.view(-1)
        result = math.sqrt(flat.dot(flat).item())
    else:
        result = torch.linalg.vector_norm(data).item()
    if not result and not data.any():
        return 0.0
    return result if 1e-15 < result < math.inf else _careful_norm(data).item()


def sum_is_finite(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """The quickest all-clear for a plain float32 tensor on the CPU."""
    if len(shape) == 1 and shape[0] <= _TINY:
        return math.isfinite(sum(tensor.tolist()))
    if not shape:
        return not tensor.dim() and math.isfinite(tensor.item())
    return (
        not tensor.is_nested and has_memory(tensor) and math.isfinite(tensor.detach().sum().item())
    )


def count_nonfinite(data: Tensor) -> tuple[int, int] | Tensor:
    """How many elements are NaN and how many inf. Off the CPU, still a tensor."""
    if not is_immediate(data):
        wide = _wide(data)
        return torch.stack([wide.isnan().sum(), wide.isinf().sum()])
    if math.isfinite(_wide(data).sum().item()):
        return 0, 0
    wide = _wide(data)
    return int(wide.isnan().sum()), int(wide.isinf().sum())


def same_bits(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return torch.equal(first, second) or bool(
        ((first == second) | (first.isnan() & second.isnan())).all()
    )


def preview(tensor: Tensor, positions: Tensor | None = None, limit: int = 4) -> str:
    """A few elements as text: all of a short tensor, else the first ones at `positions`."""
    flat = tensor.detach().reshape(-1)
    partial = flat.numel() > limit
    if partial:
        flat = flat[:limit] if positions is None else flat[positions[:limit]]
    shown = ", ".join(f"{number + 0:.3g}" for number in flat.tolist())
    return f"[{shown}, …]" if partial else f"[{shown}]"


def offending_inputs(result: Tensor, inputs: list[tuple[str, Tensor]]) -> str:
    """The input values at the first position where `result` is NaN or inf."""
    bad = ~result.detach().isfinite()
    parts = []
    for label, tensor in inputs:
        data = readable(tensor)
        if data is None or not data.is_floating_point():
            continue
        data = data.detach()
        try:
            picked = data.broadcast_to(bad.shape)[bad][:1] if bad.dim() else data
        except RuntimeError:
            picked = data
        if picked.numel() == 1:
            alone = " (a single element)" if not bad.dim() and data.dim() else ""
            parts.append(f"{label} = {picked.item():.3g}{alone}")
        elif data.numel():
            parts.append(f"{label} from {data.min().item():.3g} to {data.max().item():.3g}")
    return ", ".join(parts)


class Pending:
    """Statistics that are still on their device."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, Callable[[list[float]], None]]] = []

    def add(self, numbers: Tensor, deliver: Callable[[list[float]], None]) -> None:
        self._waiting.append((numbers.reshape(-1), deliver))

    def fetch_if_many(self) -> None:
        if len(self._waiting) >= _BATCH:
            self.fetch()

    def fetch(self) -> None:
        """Deliver everything, with one transfer for each device and dtype."""
        waiting, self._waiting = self._waiting, []
        groups: dict[object, list[tuple[Tensor, Callable[[list[float]], None]]]] = {}
        for item in waiting:
            groups.setdefault((item[0].device, item[0].dtype), []).append(item)
        for group in groups.values():
            numbers = iter(torch.cat([tensor for tensor, _ in group]).tolist())
            for tensor, deliver in group:
                deliver([next(numbers) for _ in range(tensor.numel())])
