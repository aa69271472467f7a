"""Keeps a long run bounded: most steps leave only their counts and a point in the series."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from ..records import Recording
from . import detach_rows, write_rows
from .flow import Flow

FIRST_STEPS = 3
LAST_STEPS = 4
_MAX_PINNED = 48
_MAX_NOVEL = 24


def compact(
    flow: Flow, step: int, pinned: Iterable[int], live_leaves: set[int], needed: Iterable[int]
) -> None:
    """Keep the first and last steps, the `pinned` ones, and the first with each cut or write."""
    recording = flow.recording
    cuts = [(key, v.step) for v in flow.values.values() if (key := detach_rows.row_key(flow, v))]
    writes = [(write_rows.row_key(flow, write), write.step) for write in recording.writes]
    novel = set(dict(sorted(cuts + writes, key=lambda each: -each[1])).values())
    steps = {*range(FIRST_STEPS), *range(step - LAST_STEPS, step + 1), *sorted(novel)[:_MAX_NOVEL]}
    for each in sorted(set(pinned))[:_MAX_PINNED]:
        steps.update((each - 1, each, each + 1))

    recording.dropped_steps += len({each.step for each in recording.passes} - steps)
    events: list[Any]
    for events in (
        recording.passes,
        recording.writes,
        recording.steps,
        recording.reads,
        recording.failures,
    ):
        events[:] = [each for each in events if each.step in steps]
    _drop_optimizers(recording)
    _drop_values(recording, steps, live_leaves, needed)

    left = Counter(key for v in flow.values.values() if (key := detach_rows.row_key(flow, v)))
    _tally(recording.dropped_cuts, Counter(key for key, _ in cuts) - left)
    _tally(recording.dropped_writes, Counter(key for key, each in writes if each not in steps))


def _tally(totals: dict[str, int], more: Counter[str]) -> None:
    for key, repeats in more.items():
        totals[key] = totals.get(key, 0) + repeats


def _drop_optimizers(recording: Recording) -> None:
    """Some loops make a new optimizer each time."""
    stepped = {step.optimizer for step in recording.steps}
    for number in list(recording.optimizers)[16:-16]:
        if number not in stepped:
            del recording.optimizers[number]


def _drop_values(
    recording: Recording, steps: set[int], live_leaves: set[int], needed: Iterable[int]
) -> None:
    values = recording.values
    keep = {*needed, *recording.bindings.values()}
    for value in values.values():
        if value.step in steps:
            keep.add(value.id)
            keep.update(value.inputs)
    for backward in recording.passes:
        keep.update(backward.roots, backward.wrt)
    for write in recording.writes:
        keep.add(write.target)
        keep.update(each for hazard in write.hazards for each in (hazard.saver, hazard.target))
    keep.update(read.value for read in recording.reads)
    keep.update(pile.latest for pile in recording.piles)
    leaves = live_leaves | {values[each].leaf for each in keep if each in values}
    leaves.update(leaf for backward in recording.passes for leaf in backward.leaves)
    leaves.update(alias.leaf for alias in recording.aliases)
    for number in recording.leaves.keys() - leaves:
        del recording.leaves[number]
    keep.update(leaf.value for leaf in recording.leaves.values())
    kept = {number: value for number, value in values.items() if number in keep}
    values.clear()
    values.update(kept)
