"""The data flow of a recording: autograd's edges, and the edges that gradients do not cross."""

from __future__ import annotations

import bisect
import math
import os
from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from ..records import (
    ALIAS_WRITE,
    EARLIER_GRAPH,
    EXISTING,
    NO_CREATE_GRAPH,
    NO_GRAD,
    NOT_DIFFERENTIABLE,
    NOWHERE,
    OPAQUE,
    UNCOUNTED,
    Failure,
    Leaf,
    Location,
    Name,
    Optimizer,
    Pass,
    Read,
    Recording,
    Site,
    Value,
)

if TYPE_CHECKING:
    import networkx as nx

    Graph = nx.DiGraph[int]

UNKNOWN = Site(Location("before the trace", 0, ""))
UNSEEN_OPS = (EXISTING, EARLIER_GRAPH, OPAQUE, ALIAS_WRITE)

Follow = Callable[[Value, Value], bool]  # whether to take the edge from the first to the second


def carries(source: Value, result: Value) -> bool:
    """Whether the gradient of `result` flows back to `source`."""
    return (
        source.requires_grad
        and result.requires_grad
        and not result.leaf
        and source.id not in result.blocked
    )


def severs(source: Value, result: Value) -> bool:
    """Whether a graph ends on this edge."""
    same_leaf = source.leaf and source.leaf == result.leaf
    return source.requires_grad and not same_leaf and not carries(source, result)


def within_iteration(source: Value, result: Value) -> bool:
    """Everything depends on the last gradient, so searches stop there."""
    return result.cut != NO_CREATE_GRAPH


class Flow:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.values, self.leaves = recording.values, recording.leaves
        self.passes = recording.passes
        self.pass_by_id = {each.id: each for each in self.passes}

    @cached_property
    def graph(self) -> Graph:
        """Nodes are value ids. It is built when there is a symptom to follow."""
        import networkx as nx  # it would double the time that loading the extension takes

        graph: Graph = nx.DiGraph()
        values = self.values
        graph.add_nodes_from(sorted(values))
        graph.add_edges_from(
            (source, value.id) for value in values.values() for source in value.inputs
            if source in values
        )  # fmt: skip
        return graph

    def inputs(self, value: Value) -> list[Value]:
        return self.known(value.inputs)

    def nonfinite_inputs(self, value: Value) -> list[Value]:
        return [v for v in self.inputs(value) if (v.nans or v.infs) and v.bad_from <= value.id]

    def consumers(self, value: Value) -> list[Value]:
        return self.known(self.graph.successors(value.id))

    def known(self, ids: Iterable[int]) -> list[Value]:
        """The values that are still held in detail."""
        values = self.values
        return [values[each] for each in ids if each in values]

    def known_leaves(self, ids: Iterable[int]) -> list[Leaf]:
        return [self.leaves[each] for each in ids if each in self.leaves]

    def upstream(self, starts: Iterable[int], follow: Follow = within_iteration) -> dict[int, int]:
        """What the starts were computed from, nearest first, each with its next node."""
        return self._search(starts, self.inputs, lambda found, here: follow(found, here))

    def downstream(
        self, starts: Iterable[int], follow: Follow = within_iteration
    ) -> dict[int, int]:
        return self._search(starts, self.consumers, lambda found, here: follow(here, found))

    def _search(
        self, starts: Iterable[int], neighbours: Callable[[Value], list[Value]], follow: Follow
    ) -> dict[int, int]:
        queue = deque(self.known(starts))
        came_from = {value.id: 0 for value in queue}
        while queue:
            here = queue.popleft()
            for found in neighbours(here):
                if found.id not in came_from and follow(found, here):
                    came_from[found.id] = here.id
                    queue.append(found)
        return came_from

    def path(self, search: dict[int, int], node: int) -> list[int]:
        """From a node that a search found, back to where the search began."""
        nodes = []
        while node:
            nodes.append(node)
            node = search.get(node, 0)
        return nodes

    def leaves_behind(self, starts: Iterable[int]) -> list[Leaf]:
        """The leaves that a gradient of these values would reach."""
        found = self.known(self.upstream(starts, carries))
        return self.known_leaves(sorted({v.leaf for v in found if v.leaf and v.requires_grad}))

    @cached_property
    def _states(self) -> dict[int, list[int]]:
        states: dict[int, list[int]] = {}
        for value in self.values.values():
            if value.leaf:
                states.setdefault(value.leaf, []).append(value.id)
        return states

    def states(self, leaves: Iterable[Leaf]) -> list[int]:
        """Every value that these leaves have been."""
        return [state for leaf in leaves for state in self._states.get(leaf.id, ())]

    def norm(self, backward: Pass, value: Value) -> float | None:
        if value.leaf:
            return backward.leaves.get(value.leaf) if value.requires_grad else None
        return backward.grads.get(value.id)

    @cached_property
    def latest_pass(self) -> dict[int, Pass]:
        """By non-leaf value, the latest pass that reached it."""
        return {value: backward for backward in self.passes for value in backward.grads}

    @cached_property
    def steps_with_cuts(self) -> set[int]:
        ordinary = ("", NO_CREATE_GRAPH, NO_GRAD, NOT_DIFFERENTIABLE)
        return {value.step for value in self.values.values() if value.cut not in ordinary}

    @cached_property
    def models(self) -> set[str]:
        """The outermost modules that ran."""
        return {outermost(path) for path in {value.module for value in self.values.values()}} - {""}

    @cached_property
    def used_leaves(self) -> set[int]:
        inputs = {each for value in self.values.values() for each in value.inputs}
        return {leaf.id for leaf in self.leaves.values() if leaf.value in inputs}

    def pass_after(self, moment: int) -> Pass | None:
        index = bisect.bisect(self.passes, moment, key=lambda each: each.id)
        return self.passes[index] if index < len(self.passes) else None

    def failures(self, *phrases: str) -> list[Failure]:
        """Failures with one of these phrases, except those that a library caught itself."""
        return [
            each
            for each in self.recording.failures
            if any(phrase in each.message for phrase in phrases)
            and (each.fatal or not self.site(each.site).via)
        ]

    @property
    def died_of_a_none(self) -> bool:
        """As happens soon after a `.grad` was None, on that line or a later one."""
        return "'NoneType'" in self.recording.error

    def fatal_read(self) -> tuple[Read, Value] | None:
        """The read of `.grad` whose None ended the run, and its tensor."""
        fatal = (f for f in self.recording.failures if f.fatal and "NoneType" in f.message)
        failure, reads = next(fatal, None), self.recording.reads
        if failure is None or not reads or reads[-1].value not in self.values:
            return None
        same_line = self.location(reads[-1].site) == self.location(failure.site)
        return (reads[-1], self.values[reads[-1].value]) if same_line else None

    def site(self, index: int) -> Site:
        return UNKNOWN if index == NOWHERE else self.recording.sites[index]

    def location(self, index: int) -> Location:
        return self.site(index).location

    def cut_site(self, value: Value) -> int:
        return value.site if value.cut_site == NOWHERE else value.cut_site

    def name(self, item: Value | Leaf, seen_from: int = NOWHERE) -> str:
        """The user's name, preferring the one in use at a site. Empty if there is none."""
        names: tuple[Name, ...] = item.names
        if isinstance(item, Value) and item.leaf in self.leaves:
            names = names or self.leaves[item.leaf].names
        if not names:
            return ""
        if seen_from != NOWHERE:
            site = self.site(seen_from)
            local = [name for name in names if name.scope == site.scope]
            written = [name for name in local if name.text in site.location.source]
            names = (*written, *local, *names)
        elif isinstance(item, Leaf):
            # A loop variable such as `p` says less than `model.fc.weight`.
            owned = [name for name in names if item.parameter and "." in name.text]
            names = (*owned, *(name for name in names if not name.scope), *names)
        return names[0].text

    def title(self, item: Value | Leaf) -> str:
        """A short heading: the name, else the expression, else the op."""
        if name := self.name(item):
            return name
        value = self.values.get(item.value) if isinstance(item, Leaf) else item
        if value is None or value.op in UNSEEN_OPS:
            return "(unnamed)" if value is None or value.op == EXISTING else f"({value.op})"
        site = self.site(value.site)
        if site.via and value.module:
            return f"{value.module} → {value.op}"
        return shorten(site.expression) if site.expression and not site.via else value.op

    def mention(self, item: Value | Leaf, seen_from: int = NOWHERE) -> str:
        """The tensor as the subject of a sentence."""
        if (
            isinstance(item, Value)
            and item.leaf in self.leaves
            and self.leaves[item.leaf].parameter
        ):
            item, seen_from = self.leaves[item.leaf], NOWHERE
        if name := self.name(item, seen_from):
            return f"`{name}`"
        value = self.values.get(item.value) if isinstance(item, Leaf) else item
        if value is None or value.op in UNSEEN_OPS:
            kind = "parameter" if isinstance(item, Leaf) and item.parameter else "tensor"
            return f"an unnamed {kind}" + (f" of shape {list(value.shape)}" if value else "")
        site = self.site(value.site)
        if site.via and value.module:
            return f"the output of `{value.module}`"
        if site.expression and not site.via and len(site.expression) <= 48:
            return f"`{site.expression}`"
        return f"the result of {value.op}"

    def mention_all(self, leaves: list[Leaf]) -> str:
        if module := self._whole_module(leaves):
            return f"the {len(leaves):,} parameters of `{module}`"
        return self._mention_some(leaves, 3, 2)

    def list_all(self, leaves: list[Leaf]) -> str:
        """A longer list, for under a message that had to cut it short."""
        is_cut_short = len(leaves) > 3 and not self._whole_module(leaves)
        return f"affected: {self._mention_some(leaves, 6, 6)}" if is_cut_short else ""

    def _whole_module(self, leaves: list[Leaf]) -> str:
        """The module that has these leaves and no others, if they are many."""
        if len(leaves) <= 3:
            return ""
        shared = os.path.commonprefix([self.name(leaf) for leaf in leaves])  # noqa: RUF071
        module = shared[: max(shared.rfind("."), shared.rfind("["), 0)]
        names = (self.name(leaf) for leaf in self.leaves.values())
        inside = sum(name.startswith((f"{module}.", f"{module}[")) for name in names)
        return module if inside == len(leaves) else ""

    def _mention_some(self, leaves: list[Leaf], most: int, shown: int) -> str:
        ordered = sorted(leaves, key=lambda leaf: leaf.id)
        named = list(dict.fromkeys(self.mention(leaf) for leaf in ordered))
        if len(named) > most:
            return f"{', '.join(named[:shown])} and {len(named) - shown} more"
        return join(named)

    def mention_optimizer(self, optimizer: Optimizer) -> str:
        return f"`{optimizer.name}`" if optimizer.name else f"the {optimizer.kind} optimizer"

    def mention_loss(self, backward: Pass) -> str:
        roots = self.known(backward.roots)
        name = self.name(roots[0], backward.site) if len(roots) == 1 else ""
        return f"`{name}`" if name else "the loss"

    def when(self, backward: Pass | None) -> str:
        """Words for the iteration, where the line ran more than once."""
        if backward is None or (backward.repeat == 1 and not backward.loop):
            return ""
        counters = f" ({backward.loop})" if backward.loop else ""
        return f" in iteration {backward.repeat:,}{counters}"

    def since(self, backward: Pass) -> str:
        """As `when`, for what holds from then to the end."""
        when = self.when(backward)
        is_last = all(each.site != backward.site or each.id <= backward.id for each in self.passes)
        return when if is_last or not when else f" from{when.removeprefix(' in')} on"


def outermost(path: str) -> str:
    return path.replace("[", ".").partition(".")[0]


def shorten(text: str, limit: int = 48) -> str:
    return text if len(text) <= limit else "…" + text[1 - limit :]


def join(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def how_many(elements: int) -> str:
    return "some" if elements >= UNCOUNTED else f"{elements:,}"


def number(value: float | None) -> str:
    if value is None:
        return "None"
    return "NaN" if math.isnan(value) else f"{value:.3g}"
