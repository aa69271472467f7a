"""Reads small tensors on the CPU as bytes.

Between the user's ops, any call of torch or numpy finds the processor's caches cold, and costs
many times a copy of the bytes. `.numpy()` would also leave the memory unable to grow.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, float32

LIMIT = 2**15  # bytes
_at = (ctypes.c_char * LIMIT).from_address
# Which byte of an element has the sign and the upper seven bits of the exponent, and its width.
_TOP_BYTE = {
    kind: (kind.itemsize - 1 if sys.byteorder == "little" else 0, kind.itemsize)
    for kind in (torch.float32, torch.float64, torch.bfloat16)
}


def floats_of(tensor: Tensor) -> bytes | None:
    """A copy of the elements, if it is a small and ordinary float32 tensor."""
    if type(tensor) is Tensor and tensor.dtype is float32 and tensor.is_cpu:
        try:
            size, address = tensor.nbytes, tensor.data_ptr()
            if 0 < size <= LIMIT and address and tensor.is_contiguous() and not tensor.is_neg():
                return _at(address)[:size]  # type: ignore[return-value]
        except RuntimeError:  # batched or sparse
            pass
    return None


def as_tensor(floats: bytes, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(bytearray(floats), dtype=float32).view(shape)


def norms(parts: Sequence[bytes]) -> list[float]:
    """In float64, where the squares can neither overflow nor underflow."""
    starts = np.array([0, *accumulate(map(len, parts[:-1]))]) // 4
    with np.errstate(all="ignore"):
        squares = np.square(np.frombuffer(b"".join(parts), np.float32), dtype=np.float64)
        return np.sqrt(np.add.reduceat(squares, starts)).tolist()  # type: ignore[no-any-return]


def is_finite(tensor: Tensor) -> bool:
    """The quickest all-clear. False may only mean large, unusual, or with huge numbers."""
    if type(tensor) is not Tensor or not tensor.is_cpu or not (top := _TOP_BYTE.get(tensor.dtype)):
        return False
    try:
        size, address = tensor.nbytes, tensor.data_ptr()
        if size > LIMIT or not address or not tensor.is_contiguous():
            return False
    except RuntimeError:  # batched or sparse
        return False
    exponents: Any = _at(address)[top[0] : size : top[1]]
    return 0x7F not in exponents and 0xFF not in exponents
