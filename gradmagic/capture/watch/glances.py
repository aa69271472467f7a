"""The little that is recorded of a step which is not watched in full."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeGuard

from torch import Tensor

from ...records import NOWHERE, Pass, Sampling, Step, Surprise
from ..gradients.ledger import Account
from ..journal import Journal
from ..pytorch import measure, private
from .backward import Backward
from .closures import with_closure
from .modes import Modes
from .optimizers import Optimizers, parameters_of
from .sampling import FIRST, Key, Sampler
from .updates import Updates

_JUMP = 10  # times the largest of the recent norms
_FADING = 0.995  # of that norm, in each step
_MAX_SURPRISES = 8


@dataclass
class _Tally:
    """Of one optimizer in one rest."""

    steps: int = 0
    applied: collections.Counter[int] = field(default_factory=collections.Counter)  # by tensor id


class Glances:
    def __init__(
        self, journal: Journal, backward: Backward, optimizers: Optimizers, updates: Updates,
        modes: Modes, switch: Callable[[bool], None],
    ) -> None:  # fmt: skip
        """`switch` takes the mode away, or puts it back."""
        self._journal, self._recording, self._switch = journal, journal.recording, switch
        self._backward, self._optimizers = backward, optimizers
        self._updates, self._modes = updates, modes
        self._sampler = Sampler(journal.settings.every, self._rest, self._wake)
        self._tallies: dict[int, _Tally] = {}
        self._beats = 0  # of the lead, since the last booking
        self._unseen = 0  # likewise, beats after which a hand-written update would not be seen
        self._passes: collections.Counter[int] = collections.Counter()  # by site, likewise
        self._leaves: dict[int, tuple[int, ...]] = {}  # by site, of its latest watched pass
        self._peaks: dict[Key, float] = {}
        self._pass = NOWHERE, 0  # the site and the repeat of the latest
        self._unscaled: Tensor | None = None  # what a GradScaler was last given
        self._stepping: Key | None = None
        self._first_node = 0
        self._is_alerted = False

    @property
    def is_resting(self) -> bool:
        return self._sampler.lead is not None

    def restart(self) -> None:
        self._is_alerted, self._unscaled = False, None
        self._sampler.restart()

    def pass_was_watched(self, record: Pass) -> None:
        self._sampler.pass_was_watched(record)
        self._pass = record.site, record.repeat
        if record.failed or record.create_graph or not record.leaves:
            return
        leaves = self._recording.leaves
        has_optimizer = self._recording.step_count or any(
            leaves[each].optimizers for each in record.leaves
        )
        if not has_optimizer:
            self._leaves[record.site] = tuple(record.leaves) if record.kind == "backward" else ()
            if is_calm := math.isfinite(sum(record.leaves.values())):
                norms = (leaves[each].norm or 0 for each in record.leaves)
                self._note_peak((record.site, 0), math.hypot(*norms))
            self._sampler.beat((record.site, 0), record.id, is_calm)

    def step_was_watched(self, optimizer: Any, step: Step) -> None:
        key, record = (step.site, step.optimizer), self._recording.optimizers[step.optimizer]
        self._leaves.clear()
        self._sampler.step_was_watched(step)
        self._is_alerted = False
        with self._journal.unseen():
            grads = [each.grad for each in _with_gradients(optimizer)]
            self._journal.pending.total_norm(grads, functools.partial(self._note_peak, key))
            self._journal.pending.fetch()
        is_calm = bool(step.fresh) and not record.skips and not self._is_alerted
        self._sampler.beat(key, step.id, is_calm)

    def _note_peak(self, key: Key, norm: float) -> None:
        if math.isfinite(norm):
            self._peaks[key] = max(norm, self._peaks.get(key, 0.0) * _FADING)
            if len(self._peaks) > 64:
                del self._peaks[next(iter(self._peaks))]
        else:
            self._is_alerted = True

    def loss_is_scaled(self, loss: Any) -> None:
        self._unscaled = loss if isinstance(loss, Tensor) else None

    def pass_ran(self, roots: Any, frame: FrameType) -> None:
        journal, site, loss = self._journal, NOWHERE, self._unscaled
        self._unscaled = None
        with journal.unseen():
            if (site := journal.sites.index(frame)) == NOWHERE:
                return
            repeat = self._backward.count(site)
            self._pass = site, repeat
            self._passes[site] += 1
            loss = roots[0] if loss is None and len(roots) == 1 else loss
            if isinstance(loss, Tensor):
                journal.pending.loss(loss, functools.partial(self._note_loss, site, repeat))
            if site in self._leaves:
                tensors = filter(_has_gradient, map(journal.tensors.tensor_of, self._leaves[site]))
                self._look((site, 0), list(tensors), False)
        if site != NOWHERE:
            self._heard((site, 0))

    def _note_loss(self, site: int, repeat: int, loss: float) -> None:
        self._backward.series.add_loss(site, repeat, loss)
        if not math.isfinite(loss):
            self._surprise("loss", (site, repeat), loss)

    def before_step(self, optimizer: Any, args: Any, kwargs: Any, frame: FrameType) -> Any:
        """A step that has never been watched ends the rest."""
        __tracebackhide__ = True
        key = None
        with self._journal.unseen():
            site = self._journal.sites.index(frame)
            key = None if site == NOWHERE else (site, self._optimizers.note(optimizer).id)
        self._stepping = key
        if key is None:
            return None
        if not self._sampler.knows(key):
            self.restart()
            return None
        self._optimizers.step_begins(optimizer, frame)
        if self._journal.settings.on_nan is None or hasattr(optimizer, "found_inf"):
            return None
        stop = functools.partial(self._stop_on_nan, optimizer)
        return with_closure(args, kwargs, contextlib.nullcontext, stop)

    def _stop_on_nan(self, optimizer: Any) -> None:
        __tracebackhide__ = True
        journal, norms = self._journal, list[float]()
        with journal.unseen():
            tensors = _with_gradients(optimizer)
            journal.pending.total_norm([each.grad for each in tensors], norms.append)
            journal.pending.fetch()
            bad = () if all(map(math.isfinite, norms)) else self._spoilt(tensors)
        if norms and bad and journal.settings.on_nan is not None:
            self._surprise("gradient", self._pass, norms[0], bad)
            self._optimizers.step_ends(optimizer)
            self.restart()
            names = self._recording.leaves[bad[0]].names
            journal.settings.on_nan(names[0].text if names else "a parameter", self._pass[1])

    def after_step(self, optimizer: Any) -> None:
        key = self._stepping
        if key is None or not self._optimizers.step_ends(optimizer):
            return
        with self._journal.unseen():
            record, tensors = self._recording.optimizers[key[1]], _with_gradients(optimizer)
            self._optimizers.count_step(record, bool(tensors))
            tally = self._tallies.get(record.id) or self._tallies.setdefault(record.id, _Tally())
            tally.steps += 1
            tally.applied.update(map(id, tensors))
            # A GradScaler has a fused optimizer skip the step itself.
            self._look(key, tensors, hasattr(optimizer, "found_inf"))
        self._heard(key)

    def step_was_skipped(self) -> None:
        if self.is_resting:
            self._surprise("skip", self._pass, math.nan)
        self.restart()

    def _look(self, key: Key, tensors: list[Tensor], may_skip: bool) -> None:
        pending, backward = self._journal.pending, self._pass
        grads = [each.grad for each in tensors]
        is_now = not grads or measure.is_immediate(tensors[0])

        def judge(norm: float) -> None:
            peak = self._peaks.get(key, 0.0)
            if math.isfinite(norm):
                if norm > _JUMP * peak > 0:
                    self._surprise("jump", backward, norm, usual=peak)
                self._note_peak(key, norm)
            elif may_skip:
                self._surprise("skip", backward, norm)
            else:
                self._surprise("gradient", backward, norm, spoilt())

        def spoilt() -> tuple[int, ...]:
            """Off the CPU the number comes when those gradients are gone."""
            return self._spoilt(tensors) if is_now else self._numbers(tensors)

        pending.total_norm(grads, judge)
        pending.fetch_if_many()

    def _spoilt(self, tensors: list[Tensor]) -> tuple[int, ...]:
        grads = ((each, each.grad) for each in tensors if each.grad is not None)
        return self._numbers([x for x, grad in grads if not math.isfinite(measure.norm(grad) or 0)])

    def _numbers(self, tensors: list[Tensor]) -> tuple[int, ...]:
        return tuple(leaf.id for leaf in self._journal.tensors.leaves_of(tensors, NOWHERE))

    def _surprise(
        self, kind: Any, backward: tuple[int, int], number: float,
        leaves: tuple[int, ...] = (), usual: float = 0.0,
    ) -> None:  # fmt: skip
        self._is_alerted = True
        sampling, moment = self._sampling(), self._journal.tensors.next_id()
        sampling.alerts += 1
        # Room for each kind, so that jumps cannot crowd out the NaN that follows them.
        if sum(each.kind == kind for each in sampling.surprises) < _MAX_SURPRISES:
            sampling.surprises.append(Surprise(moment, *backward, kind, number, usual, leaves))

    def _sampling(self) -> Sampling:
        learning = self._journal.learning
        if learning.sampling is None:
            learning.sampling = Sampling(self._journal.settings.every)
        return learning.sampling

    def _heard(self, key: Key) -> None:
        is_lead = key == self._sampler.lead
        self._beats += is_lead
        if is_lead:
            with self._journal.unseen():
                self._journal.settings.on_step()
        if self._is_alerted and (key[1] or is_lead):
            self.restart()
        else:
            self._sampler.heard(key)
        self._unseen += is_lead and self.is_resting

    def _rest(self) -> None:
        journal = self._journal
        with journal.unseen():
            journal.names.before_op(None)
            journal.leaf_copies.settle()
            journal.pending.fetch()
            for account in journal.ledger.accounts.values():
                for backward in account.passes:  # what becomes of it will not be seen
                    backward.used = True
            self._modes.settle()
        self._first_node = private.next_sequence_number()
        self._unseen = 1
        self._switch(True)

    def _wake(self, at: Key | None) -> None:
        journal = self._journal
        self._switch(False)
        with journal.unseen():
            self._forget_gradients(at)
            self.book()
            end = private.next_sequence_number()
            journal.tensors.add_region(self._first_node, end, self._pass[0], "unwatched")
            journal.step_is_over = True
            journal.escapes.clear()
        if self._is_alerted and at is not None:  # off the CPU it has only just become known
            self._sampler.hold = FIRST

    def _forget_gradients(self, at: Key | None) -> None:
        """All that is known of a `.grad` is that the step at this beat has just applied it."""
        accounts = self._journal.ledger.accounts
        optimizer = self._recording.optimizers.get(at[1]) if at else None
        applied = set(optimizer.leaves if optimizer else ())
        for leaf, account in accounts.items():
            if leaf not in applied or account.use != "step":
                accounts[leaf] = Account()
            elif account.opener is not None:  # nothing clears it
                account.count += self._passes[account.passes[-1].site]

    def book(self) -> None:
        """Bring the counts of steps up to date."""
        journal, lead = self._journal, self._sampler.lead
        if lead is None:
            return
        journal.pending.fetch()
        for number, tally in self._tallies.items():
            for key in self._recording.optimizers[number].leaves:
                leaf, tensor = self._recording.leaves[key], journal.tensors.tensor_of(key)
                applied = tally.applied[id(tensor)]
                if applied:
                    leaf.applied, leaf.updated = leaf.applied + applied, journal.tensors.next_id()
                if applied or leaf.requires_grad:
                    update = self._updates.of(leaf, number)
                    update.steps += applied
                    update.skipped += tally.steps - applied
                    update.unwatched += applied
        watched = self._sampler.watched_count(lead) - 1  # the last one's update came unseen
        for update in journal.learning.updates.values():
            if not update.optimizer:  # as many for each beat as were seen
                more = round(self._unseen * min(1, (update.steps - update.unwatched) / watched))
                update.steps, update.unwatched = update.steps + more, update.unwatched + more
        self._modes.add_unwatched(self._beats)
        if self._beats or self._passes:
            self._sampling().unwatched += self._beats
        self._tallies.clear()
        self._passes.clear()
        self._beats = self._unseen = 0


def _has_gradient(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return tensor is not None and tensor.is_leaf and tensor.grad is not None


def _with_gradients(optimizer: Any) -> list[Tensor]:
    return [each for each in parameters_of(optimizer) if each.is_leaf and each.grad is not None]
