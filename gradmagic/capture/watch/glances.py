"""The little that is recorded of a step which is not watched in full."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor

from ...records import NOWHERE, Pass, Step
from ..gradients.ledger import Account
from ..journal import Journal
from ..pytorch import measure, private
from .backward import Backward
from .closures import with_closure
from .modes import Modes
from .optimizers import Optimizers, parameters_of
from .sampling import FIRST, Key, Sampler
from .surprises import BATCH, Glance, Surprises, glance_at
from .updates import Updates

_PATIENCE = 0.1  # seconds for which the counts may be behind, as the user sees them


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
        self._surprises = Surprises(journal)
        self._pass = NOWHERE, 0  # the site and the repeat of the latest
        self._unscaled: Tensor | None = None  # what a GradScaler was last given
        self._stepping: Key | None = None
        self._first_node = 0
        self._waiting: list[Glance] = []
        self._room, self._due = 0, 0.0  # how many of them may wait, and until when

    @property
    def is_resting(self) -> bool:
        return self._sampler.lead is not None

    def restart(self) -> None:
        with self._journal.unseen():
            self.catch_up()
        self._surprises.is_alerted, self._unscaled = False, None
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
                self._surprises.note_peak((record.site, 0), math.hypot(*norms))
            self._sampler.beat((record.site, 0), record.id, is_calm)

    def step_was_watched(self, optimizer: Any, step: Step) -> None:
        key, record = (step.site, step.optimizer), self._recording.optimizers[step.optimizer]
        self._leaves.clear()
        self._sampler.step_was_watched(step)
        self._surprises.is_alerted = False
        with self._journal.unseen():
            norm = glance_at(key, parameters_of(optimizer)).norm
            self._journal.pending.take(norm, functools.partial(self._surprises.note_peak, key))
            self._journal.pending.fetch()
        is_calm = bool(step.fresh) and not record.skips and not self._surprises.is_alerted
        self._sampler.beat(key, step.id, is_calm)

    def loss_is_scaled(self, loss: Any) -> None:
        self._unscaled = loss if isinstance(loss, Tensor) else None

    def pass_ran(self, roots: Any, frame: FrameType) -> None:
        journal, loss, self._unscaled = self._journal, self._unscaled, None
        with journal.unseen():
            if (site := journal.sites.index(frame)) == NOWHERE:
                return
            glance = Glance((site, 0))
            if site in self._leaves:
                tensors = map(journal.tensors.tensor_of, self._leaves[site])
                glance = glance_at(glance.key, [each for each in tensors if each is not None])
            loss = roots[0] if loss is None and len(roots) == 1 else loss
            if isinstance(loss, Tensor):
                glance.loss = measure.single(loss)
            self._note(glance)

    def before_step(self, optimizer: Any, args: Any, kwargs: Any, frame: FrameType) -> Any:
        """A step that has never been watched ends the rest."""
        __tracebackhide__ = True
        site, self._stepping = NOWHERE, None
        with self._journal.unseen():
            site = self._journal.sites.index(frame)
        if site == NOWHERE:
            return None
        record = self._optimizers.record_of(optimizer)
        if record is None or not self._sampler.knows(key := (site, record.id)):
            self.restart()
            return None
        self._stepping = key
        self._optimizers.step_begins(optimizer, frame)
        if self._journal.settings.on_nan is None or hasattr(optimizer, "found_inf"):
            return None
        stop = functools.partial(self._stop_on_nan, optimizer, key)
        return with_closure(args, kwargs, contextlib.nullcontext, stop)

    def _stop_on_nan(self, optimizer: Any, key: Key) -> None:
        __tracebackhide__ = True
        journal, norms = self._journal, list[float]()
        with journal.unseen():
            self.catch_up()
            glance = glance_at(key, parameters_of(optimizer))
            journal.pending.take(glance.norm, norms.append)
            journal.pending.fetch()
            bad = () if all(map(math.isfinite, norms)) else self._surprises.spoilt(glance)
        if norms and bad and journal.settings.on_nan is not None:
            self._surprises.add("gradient", self._pass, norms[0], bad)
            self._optimizers.step_ends(optimizer)
            self.restart()
            names = self._recording.leaves[bad[0]].names
            journal.settings.on_nan(names[0].text if names else "a parameter", self._pass[1])

    def after_step(self, optimizer: Any) -> None:
        key = self._stepping
        if key is None or not self._optimizers.step_ends(optimizer):
            return
        with self._journal.unseen():
            glance = glance_at(key, parameters_of(optimizer))
            glance.may_skip = hasattr(optimizer, "found_inf")
            self._note(glance)

    def step_was_skipped(self) -> None:
        if self.is_resting:
            self._surprises.add("skip", self._pass, math.nan)
        self.restart()

    def _note(self, glance: Glance) -> None:
        """Ordinary ones are booked in batches, as each step leaves the processor's caches cold."""
        self._waiting.append(glance)
        is_due = len(self._waiting) >= self._room or time.monotonic() > self._due
        if is_due or not self._surprises.can_wait(glance):
            self.catch_up()
            self._journal.settings.on_step()

    def catch_up(self) -> None:
        """Count and judge the glances that wait. Only the last one can end the rest."""
        waiting, self._waiting = self._waiting, []
        for glance in waiting:
            key, is_lead = glance.key, glance.key == self._sampler.lead
            self._beats += is_lead
            self._count(glance)
            if self._surprises.is_alerted and (key[1] or is_lead) and glance is waiting[-1]:
                self.restart()
            else:
                self._sampler.heard(key)
            self._unseen += is_lead and self.is_resting
        self._room = min(BATCH, self._sampler.beats_left())
        self._due = time.monotonic() + _PATIENCE

    def _count(self, glance: Glance) -> None:
        (site, optimizer), pending = glance.key, self._journal.pending
        if optimizer:
            self._optimizers.count_step(self._recording.optimizers[optimizer], bool(glance.tensors))
            tally = self._tallies.get(optimizer) or self._tallies.setdefault(optimizer, _Tally())
            tally.steps += 1
            tally.applied.update(glance.tensors)
        else:
            self._pass = site, self._backward.count(site)
            self._passes[site] += 1
            pending.take(glance.loss, functools.partial(self._note_loss, self._pass))
        pending.take(glance.norm, functools.partial(self._surprises.judge_norm, glance, self._pass))
        pending.fetch_if_many()

    def _note_loss(self, backward: tuple[int, int], loss: float) -> None:
        self._backward.series.add_loss(*backward, loss)
        if not math.isfinite(loss):
            self._surprises.add("loss", backward, loss)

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
        self._unseen, self._room = 1, 0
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
        if (
            self._surprises.is_alerted and at is not None
        ):  # off the CPU it has only just become known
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
        self.catch_up()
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
            self._surprises.sampling().unwatched += self._beats
        self._tallies.clear()
        self._passes.clear()
        self._beats = self._unseen = 0
