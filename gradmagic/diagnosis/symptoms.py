"""Measures the symptoms of a run. It has to be cheap where all is well."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise

from ..graph import cuts, forms, ops, trails
from ..graph.flow import Flow, carries, once
from ..graph.terms import terms
from ..records import (
    GRADIENT,
    NO_GRAD,
    NOT_DIFFERENTIABLE,
    NOWHERE,
    Leaf,
    Pass,
    Point,
)
from . import checked, contracts, intent, learning, overflows, progress, writes
from .symptom import Kind, Symptom

HUGE, TINY, ORDERS = 1e6, 1e-6, 6


def exceptions(flow: Flow) -> Iterator[Symptom]:
    for failure in flow.recording.failures:
        if failure.fatal or not flow.site(failure.site).via:  # else a library caught its own
            yield Symptom(Kind.RAISED, None, flow.pass_of(failure.backward), failure)


def missing_gradients(flow: Flow) -> Iterator[Symptom]:
    for each in intent.expected(flow).values():
        yield Symptom(Kind.NONE, each.leaf, each.backward, None, each.intent, each.late)
    for read in flow.recording.reads:
        for value in flow.known([read.value]):
            if value.requires_grad and not value.leaf:
                yield Symptom(Kind.NONE, value, event=read)


def idle_parts_of_losses(flow: Flow) -> Iterator[Symptom]:
    """Terms without a graph, and ways to the loss that a cut closes while others stay open."""
    ordinary = ("", NO_GRAD, NOT_DIFFERENTIABLE)
    steps = {v.step for v in flow.values.values() if v.cut not in ordinary and v.op != GRADIENT}
    for backward in intent.typical_passes(flow):
        for term in terms(flow, backward):
            is_idle = term.value.ancestry and not term.value.requires_grad
            if is_idle and intent.cut_of_idle_term(flow, term, backward):
                yield Symptom(Kind.NONE, term.value, backward, term)
        if not steps.isdisjoint((backward.step - 1, backward.step)):
            for cut in cuts.cuts_before(flow, backward.roots):
                for leaf in intent.short_changed(flow, cut, backward):
                    yield Symptom(Kind.PARTIAL, leaf, backward, cut)


def outdated_results(flow: Flow) -> Iterator[Symptom]:
    done = set()
    for backward in flow.passes:
        if backward.failed or backward.repeat == 1 or backward.site in done:
            continue
        old = {
            v.id: v
            for v in flow.known(backward.grads)
            if v.step < backward.step and 0 < v.first_pass < backward.id
        }
        inside = flow.upstream(backward.roots, carries) if old else {}
        for carried in (v for v in old.values() if v.id in inside and inside[v.id] not in old):
            earlier, leaves = flow.pass_of(carried.first_pass), flow.leaves_behind([carried.id])
            is_view = any(flow.values[leaf.value].memory == carried.memory for leaf in leaves)
            changed = any(earlier.uses.get(leaf.id) in ("step", "update") for leaf in leaves)
            if (
                changed
                and not is_view
                and earlier.site == backward.site
                and not earlier.create_graph
            ):
                done.add(backward.site)
                yield Symptom(Kind.OUTDATED, carried, backward)
                break


def unapplied_gradients(flow: Flow) -> Iterator[Symptom]:
    recording = flow.recording
    waiting = {leaf.id for leaf in flow.leaves.values() if not (leaf.updated or leaf.applied)}
    done: set[tuple[int, int]] = set()
    for step in recording.steps:
        backward = flow.pass_of(step.last_pass)
        for leaf in flow.known_leaves(sorted(waiting.intersection(backward.leaves))):
            if (step.optimizer, leaf.id) not in done and intent.should_be_applied(flow, leaf, step):
                yield Symptom(Kind.NOT_APPLIED, leaf, backward, step)
            done.add((step.optimizer, leaf.id))
    idle = {step.last_pass for step in recording.steps if not step.fresh}
    for backward in flow.passes:
        if backward.cleared_at != NOWHERE and (backward.id in idle or not backward.used):
            optimizer = intent.meant_to_apply(flow, backward, backward.id in idle)
            if optimizer is not None:
                yield Symptom(Kind.NOT_APPLIED, optimizer, backward)


def idle_optimizers(flow: Flow) -> Iterator[Symptom]:
    first = {step.optimizer: step for step in reversed(flow.recording.steps) if not step.fresh}
    for number, step in reversed(first.items()):
        yield Symptom(
            Kind.IDLE, flow.recording.optimizers[number], flow.pass_of(step.last_pass), step
        )


def changed_references(flow: Flow) -> Iterator[Symptom]:
    for alias in flow.recording.aliases:
        # Code that writes through the reference, or reads each new state, wants it to be live.
        if not alias.written and alias.changes_used <= 1 and alias.leaf in flow.leaves:
            yield Symptom(Kind.CHANGED, flow.leaves[alias.leaf], event=alias)


def sums(flow: Flow) -> Iterator[Symptom]:
    seen = set()
    for backward in flow.passes:
        for leaf in flow.known_leaves(backward.carried):
            key = (backward.site, leaf.id, backward.carried[leaf.id], backward.uses.get(leaf.id))
            if key not in seen and not intent.accumulates(flow, backward, leaf):
                yield Symptom(Kind.SUMMED, leaf, backward)
            seen.add(key)


def huge_gradients(flow: Flow) -> Iterator[Symptom]:
    if not any(leaf.peak > HUGE for leaf in flow.leaves.values()):
        return
    by_site: dict[int, list[Point]] = {}
    for point in flow.recording.series:
        by_site.setdefault(point.site, []).append(point)
    over_steps = [
        each for site, points in by_site.items() for each in _diverging(flow, site, points)
    ]
    yield from over_steps
    done = set()
    for backward in () if over_steps else flow.passes:
        norms = backward.leaves
        huge = [leaf for leaf in flow.known_leaves(norms) if HUGE < norms[leaf.id] < math.inf]
        if huge and backward.site not in done and not backward.scaled:
            done.add(backward.site)
            largest = trails.state_in(flow, backward, max(huge, key=lambda leaf: norms[leaf.id]))
            change = trails.change_along(backward, trails.main_trail(flow, backward, largest), True)
            if change is not None and change.orders >= ORDERS:
                yield from (Symptom(Kind.HUGE, leaf, backward, change) for leaf in huge)


def _diverging(flow: Flow, site: int, points: list[Point]) -> Iterator[Symptom]:
    """The event runs from the first gradient up to the first that is not finite."""
    broken = next((n for n, p in enumerate(points) if not math.isfinite(p.norm)), len(points))
    finite = [point for point in points[:broken] if point.norm > 0]
    passes = [each for each in flow.passes if each.site == site] or flow.passes
    if len(finite) < 3 or any(each.scaled for each in passes):
        return
    rising = sum(b.norm > a.norm for a, b in pairwise(finite[-4:])) >= 2
    if rising and finite[-1].norm > max(HUGE, 10**ORDERS * finite[0].norm):
        course = finite + points[broken : broken + 1]
        for leaf in flow.known_leaves(finite[-1].leaves):
            if leaf.updated:
                yield Symptom(Kind.HUGE, leaf, passes[0], course)


def nonfinite_numbers(flow: Flow) -> Iterator[Symptom]:
    """For each loss and each leaf, the first pass that spoilt it."""
    done: set[object] = set()
    for backward in flow.passes:
        roots = [root for root in flow.known(backward.roots) if root.nans or root.infs]
        if not roots and all(map(math.isfinite, backward.leaves.values())):
            continue
        bad = [
            x
            for x in flow.known_leaves(backward.leaves)
            if not math.isfinite(backward.leaves[x.id])
        ]
        if overflows.was_only_tried(flow, backward):
            done.add("tried")
        elif not overflows.expects_overflow(flow, backward, roots, bad):
            if roots and "loss" not in done:
                yield Symptom(Kind.NOT_FINITE, roots[0], backward, roots[0])
                done.add("loss")
            yield from (Symptom(Kind.NOT_FINITE, x, backward) for x in bad if x.id not in done)
            done.update(leaf.id for leaf in bad)
    if done.isdisjoint(("loss", "tried")):  # a loop may test its loss, and skip backward
        for value in flow.values.values():
            is_loss = value.nans and value.requires_grad and not value.shape and value.names
            if is_loss and value.id > flow.recording.episode_began:
                yield Symptom(Kind.NOT_FINITE, value, event=value, intent=intent.Intent.DOUBTFUL)
                break


def unwatched_nonfinite_numbers(flow: Flow) -> Iterator[Symptom]:
    sampling = flow.learning.sampling
    found = [x for x in sampling.surprises if x.kind in ("loss", "gradient")] if sampling else []
    if found := [each for each in found if not overflows.was_dropped_unwatched(flow, each)]:
        leaves = flow.known_leaves(next((x.leaves for x in found if x.leaves), ()))
        for leaf in leaves if leaves else (None,):
            yield Symptom(Kind.NOT_FINITE, leaf, event=found[0])


def small_gradients(flow: Flow) -> Iterator[Symptom]:
    for leaf in intent.learners(flow).values():
        backward = flow.pass_of(leaf.last_pass)
        if backward.failed or not backward.id or leaf.peak > _small(flow, backward):
            continue
        state = trails.state_in(flow, backward, leaf)
        if not state.size:
            continue
        if not leaf.peak or leaf.id in idle_networks(flow, backward):
            if not backward.create_graph:
                yield Symptom(Kind.ZERO, leaf, backward)
            continue
        # A loss that is nearly zero has nothing left to teach.
        is_tiny = leaf.peak < TINY * min(1, abs(backward.loss or 1))
        has_faded = is_tiny and trails.falls(flow, backward).get(state.id, 1) <= 10**-ORDERS
        if (
            has_faded
            and state.id not in trails.silenced(flow, backward)
            and not _keeps_pace(flow, leaf)
        ):
            yield Symptom(Kind.TINY, leaf, backward, intent=intent.despite_tiny(flow, leaf))


def _keeps_pace(flow: Flow, leaf: Leaf) -> bool:
    """Adam moves a weight at full speed, down to a gradient near its `eps`."""
    update = flow.learning.updates.get(leaf.id)
    if update is None or not update.moves:
        return False
    change = max(move.change for move in update.moves)
    return change >= 0.02 * _largest_change(flow, update.optimizer) > 0


@once
def _largest_change(flow: Flow, optimizer: int) -> float:
    updates = (each for each in flow.learning.updates.values() if each.optimizer == optimizer)
    return max(move.change for update in updates for move in update.moves)


def lost_gradients(flow: Flow) -> Iterator[Symptom]:
    """All gradients have become zero for good, at a flat part of an op, with loss left."""
    for run in progress.of_run(flow):
        points = [each for each in flow.recording.series if each.site == run.course.site]
        last = next((each.repeat for each in reversed(points) if each.norm), None)
        if last is None or points[-1].repeat - last < max(5, run.course.count / 4):
            continue
        backward = next(each for each in reversed(flow.passes) if each.site == run.course.site)
        if not run.broke and run.end > 0.01 * abs(run.start) and not run.is_game:
            for leaf, _ in run.trained:
                turn = trails.zeroings(flow, backward).get(trails.state_in(flow, backward, leaf).id)
                if (
                    turn
                    and turn.op.op in ops.SQUASHING
                    and turn.op not in forms.heads(flow, backward)
                ):
                    yield Symptom(Kind.ZERO, leaf, backward, last, late=True)


@once
def _small(flow: Flow, backward: Pass) -> float:
    """A leaf with a larger gradient than this is neither tiny nor noise."""
    return max(TINY, 1e-5 * max(backward.grads.values(), default=0))


@once
def idle_networks(flow: Flow, backward: Pass) -> set[int]:
    """Leaves that get only zeros or noise, with nothing that learns between them and the loss."""
    quiet = trails.silenced(flow, backward)
    learners = [x for x in flow.known_leaves(backward.leaves) if x.id in intent.learners(flow)]
    states = {leaf.id: trails.state_in(flow, backward, leaf) for leaf in learners}
    idle = {
        leaf.id
        for leaf in learners
        if states[leaf.id].id in quiet and leaf.peak <= _small(flow, backward)
    }
    busy = [v.id for n in states.keys() - idle for v in trails.feeders(flow, backward, states[n])]
    idle -= {leaf.id for leaf in flow.leaves_behind(busy)}
    # A lone shift or scale, such as a bias before softmax, is no network.
    return idle if not busy or any(len(states[n].shape) > 1 for n in idle) else set()


def piles(flow: Flow) -> Iterator[Symptom]:
    for pile in flow.recording.piles:
        if not pile.consumed:
            yield Symptom(Kind.GROWS, None, event=pile)


MEASURES = (
    exceptions,
    writes.spoilt_gradients,
    writes.bad_functions,
    outdated_results,
    missing_gradients,
    idle_parts_of_losses,
    unapplied_gradients,
    idle_optimizers,
    changed_references,
    sums,
    huge_gradients,
    unwatched_nonfinite_numbers,
    nonfinite_numbers,
    small_gradients,
    lost_gradients,
    piles,
    contracts.broken_contracts,
    contracts.replaced_totals,
    checked.flaws,
    learning.runaway_losses,
    learning.still_weights,
    learning.stalled_losses,
    learning.idle_units,
    learning.lost_updates,
    learning.wrong_modes,
    learning.stale_weights,
    learning.skipped_steps,
    learning.useless_clipping,
)
