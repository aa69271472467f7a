"""Judges the loss and the gradient norm of the steps that are not watched in full."""

from __future__ import annotations

import math
import operator
from types import NoneType
from typing import Any

from msgspec import Struct
from torch import Tensor

from ...records import Sampling, Surprise
from ..journal import Journal
from ..pytorch import measure
from .sampling import Key

BATCH = 64  # glances that may wait to be judged
_JUMP = 10  # times the largest of the recent norms
_FADING = 0.995  # of that norm, in each step
_CALM = _JUMP * _FADING**BATCH  # no jump, however that norm fades in a batch
_MAX_SURPRISES = 8
_GRAD, _IS_LEAF = operator.attrgetter("grad"), operator.attrgetter("is_leaf")


class Glance(Struct):
    """What was measured at a step or a pass."""

    key: Key
    loss: measure.Number = None
    norm: measure.Number = None
    tensors: tuple[int, ...] = ()  # the ids of those that had a gradient
    may_skip: bool = False  # a GradScaler has a fused optimizer skip the step itself


def glance_at(key: Key, tensors: list[Tensor]) -> Glance:
    tensors = [*filter(_IS_LEAF, tensors)]
    grads = [*map(_GRAD, tensors)]
    if NoneType in map(type, grads):
        tensors = [each for each in tensors if each.grad is not None]
        grads = [*map(_GRAD, tensors)]
    return Glance(key, None, measure.total_norm(grads), (*map(id, tensors),))


class Surprises:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._tensors = journal, journal.tensors
        self._peaks: dict[Key, float] = {}
        self.is_alerted = False

    def can_wait(self, glance: Glance) -> bool:
        """Off the CPU its numbers are not known yet, so it has to."""
        loss, norm = glance.loss, glance.norm
        if type(norm) is float and not norm <= _CALM * self._peaks.get(glance.key, 0.0):
            return False
        return not self.is_alerted and (type(loss) is not float or math.isfinite(loss))

    def note_peak(self, key: Key, norm: float) -> None:
        if math.isfinite(norm):
            self._peaks[key] = max(norm, self._peaks.get(key, 0.0) * _FADING)
            if len(self._peaks) > 64:
                del self._peaks[next(iter(self._peaks))]
        else:
            self.is_alerted = True

    def judge_norm(self, glance: Glance, backward: tuple[int, int], norm: float) -> None:
        peak = self._peaks.get(glance.key, 0.0)
        if math.isfinite(norm):
            if norm > _JUMP * peak > 0:
                self.add("jump", backward, norm, usual=peak)
            self.note_peak(glance.key, norm)
        elif glance.may_skip:
            self.add("skip", backward, norm)
        else:  # off the CPU the number comes when those gradients are gone
            leaves = self.spoilt if type(glance.norm) is float else self._leaves
            self.add("gradient", backward, norm, leaves(glance))

    def spoilt(self, glance: Glance) -> tuple[int, ...]:
        """Of its leaves, those whose gradient has NaN or inf now."""
        grads = {n: getattr(self._tensors.tensor_of(n), "grad", None) for n in self._leaves(glance)}
        norms = {n: measure.norm(grad) for n, grad in grads.items() if grad is not None}
        return tuple(n for n, norm in norms.items() if not math.isfinite(norm or 0))

    def _leaves(self, glance: Glance) -> tuple[int, ...]:
        entries = filter(None, map(self._tensors.entries.get, glance.tensors))
        return tuple(
            x.value.leaf for x in entries if x.value.leaf in self._journal.recording.leaves
        )

    def add(
        self, kind: Any, backward: tuple[int, int], number: float,
        leaves: tuple[int, ...] = (), usual: float = 0.0,
    ) -> None:  # fmt: skip
        """`backward` is the site and the repeat of the latest pass."""
        self.is_alerted = True
        sampling, moment = self.sampling(), self._tensors.next_id()
        sampling.alerts += 1
        # Room for each kind, so that jumps cannot crowd out the NaN that follows them.
        if sum(each.kind == kind for each in sampling.surprises) < _MAX_SURPRISES:
            sampling.surprises.append(Surprise(moment, *backward, kind, number, usual, leaves))

    def sampling(self) -> Sampling:
        learning = self._journal.learning
        if learning.sampling is None:
            learning.sampling = Sampling(self._journal.settings.every)
        return learning.sampling
