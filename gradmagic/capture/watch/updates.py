"""Measures what steps do to the weights, by comparing them before and after."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ...records import Leaf, Move, Pass, Update
from ..gradients.ledger import mark
from ..journal import Journal
from ..pytorch import samples
from ..pytorch.samples import Array


@dataclass
class Before:
    """The weights ahead of a step that is to be measured."""

    leaves: list[Leaf]
    sizes: list[int]
    numbers: Array
    moves: list[Move]
    gradients: Array | None = None


class Updates:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._tensors = journal, journal.tensors
        self._recording, self._updates = journal.recording, journal.learning.updates
        self._origins: dict[int, Array] = {}  # by leaf, its sample before the first step
        self._pass = 0  # the latest, until it is known what the user's code did after it
        self._loose: list[Leaf] = []  # of that pass, in no optimizer
        self._before: Before | None = None

    def release(self) -> None:
        self._origins.clear()
        self._loose, self._before = [], None

    def forget_dropped(self) -> None:
        for number in self._origins.keys() - self._updates.keys():
            del self._origins[number]

    def of(self, leaf: Leaf, optimizer: int) -> Update:
        update = self._updates.get(leaf.id)
        if update is None or update.id < self._recording.round_began:
            update = self._updates[leaf.id] = Update(self._tensors.next_id(), optimizer)
            self._origins.pop(leaf.id, None)
        update.optimizer = optimizer or update.optimizer
        return update

    def stepped(
        self, leaves: Iterable[Leaf], idle: set[int], optimizer: int, rate: float | None
    ) -> None:
        updates, began = self._updates, self._recording.round_began
        for leaf in leaves:
            if leaf.id not in idle:
                update = updates.get(leaf.id)
                if update is None or update.id < began or update.optimizer != optimizer:
                    update = self.of(leaf, optimizer)
                update.steps, update.rate = update.steps + 1, rate
            elif leaf.requires_grad:
                self.of(leaf, optimizer).skipped += 1

    def look(self, leaves: list[Leaf], scale: float = 1.0) -> Before | None:
        """`scale` is a factor that the step itself will take out of the gradients."""
        chosen, parts, moves = [], [], []
        for leaf in leaves:
            tensor = self._tensors.tensor_of(leaf.id)
            if tensor is not None and (part := samples.part_of(tensor)) is not None:
                chosen.append(leaf)
                parts.append(part)
                moves.append(Move(0, 0.0, 0.0, 0.0, 0.0))
                self._note_gradient(leaf, tensor.grad, moves[-1], scale)
        if not parts:
            return None
        return Before(chosen, [len(each) for each in parts], samples.joined(parts), moves)

    def _note_gradient(self, leaf: Leaf, grad: Tensor | None, move: Move, scale: float) -> None:
        account = self._journal.ledger.accounts.get(leaf.id)
        # Unscaling counts no new version.
        if (
            account
            and account.passes
            and account.mark == mark(grad)
            and not account.passes[-1].scaled
        ):
            move.applied = leaf.norm
        elif grad is not None:
            self._journal.pending.norm(grad, functools.partial(_set_applied, move, scale))

    def compare(self, before: Before, wanted: set[int] | None = None) -> None:
        tensors = (self._tensors.tensor_of(leaf.id) for leaf in before.leaves)
        parts = [None if each is None else samples.part_of(each) for each in tensors]
        if [None if each is None else len(each) for each in parts] != before.sizes:
            return  # one of them was dropped or resized
        now, old = samples.joined([each for each in parts if each is not None]), before.numbers
        ends = np.cumsum(before.sizes)
        starts, origins = ends - before.sizes, []
        for leaf, start, end in zip(before.leaves, starts.tolist(), ends.tolist(), strict=True):
            if len(self._origins.get(leaf.id, ())) != end - start:
                self._origins[leaf.id] = old[start:end].copy()
            origins.append(self._origins[leaf.id])
        with np.errstate(all="ignore"):
            rows = np.array([old, now - old, now - np.concatenate(origins), now != old], float)
            along = rows[1] * (0 if before.gradients is None else before.gradients)
            means = np.add.reduceat(np.square(rows), starts, axis=1) / before.sizes
            np.sqrt(means[:3], out=means[:3])
            uphill = (np.add.reduceat(along, starts) > 0).tolist()
        measured = zip(before.leaves, before.moves, means.T.tolist(), uphill, strict=True)
        for leaf, move, numbers, is_uphill in measured:
            if (wanted is None or leaf.id in wanted) and (update := self._updates.get(leaf.id)):
                move.size, move.change, move.travel, move.moved = numbers
                move.step, move.rate = update.steps + update.skipped, update.rate
                move.uphill = is_uphill
                update.moves.append(move)

    def pass_ended(self, backward: Pass) -> None:
        """A hand-written update may be many writes: all that happens up to the next step."""
        leaves, optimizers = self._recording.leaves, self._recording.optimizers
        self._pass, self._before = backward.id, None
        stepping = {number for number, each in optimizers.items() if each.steps}
        reached = map(leaves.__getitem__, backward.leaves)
        self._loose = [leaf for leaf in reached if stepping.isdisjoint(leaf.optimizers)]

    def before_write(self) -> None:
        """The user's code is about to write to a leaf."""
        if self._before is not None or not self._loose:
            return
        update = self._updates.get(self._loose[0].id)
        if update and update.id > self._recording.round_began and not is_due(update):
            return
        before = self._before = self.look(self._loose)
        if before is not None:
            tensors = (self._tensors.tensor_of(leaf.id) for leaf in before.leaves)
            grads = [tensor.grad for tensor in tensors if tensor is not None]
            parts = [p for g in grads if g is not None and (p := samples.part_of(g)) is not None]
            if [len(each) for each in parts] == before.sizes:
                before.gradients = samples.joined(parts)

    def by_optimizer(self, leaves: list[int]) -> None:
        if self._loose:
            held = set(leaves)
            self._loose = [leaf for leaf in self._loose if leaf.id not in held]

    def settle(self) -> None:
        """Book the hand-written updates since the latest pass."""
        done = [leaf for leaf in self._loose if leaf.updated > self._pass]
        if not done:
            return
        for leaf in done:
            self.of(leaf, 0).steps += 1
        if self._before is not None:
            self.compare(self._before, {leaf.id for leaf in done})
        self._loose, self._before = [], None


def is_due(update: Update) -> bool:
    return samples.is_due(update.steps - update.unwatched)


def _set_applied(move: Move, scale: float, norm: float) -> None:
    move.applied = norm / scale
