"""What a rule is, and how it words a finding."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..graph.flow import Flow
from ..records import NOWHERE, Failure, Finding, Leaf, Location, Pass, Related, Severity

Line = tuple[int, str]  # a site, and what happens there
_MAX_NODES = 200


class Moment(Protocol):
    @property
    def id(self) -> int: ...
    @property
    def step(self) -> int: ...


@dataclass
class Claim:
    """A rule's account of one cause."""

    severity: Severity
    message: str
    at: Line
    fix: str
    moment: Moment  # orders causes before effects, and keeps its step from being dropped
    before: Sequence[Line] = ()
    after: Sequence[Line] = ()
    evidence: Sequence[str] = ()
    nodes: Sequence[int] = ()
    caller: Location | None = None  # the line to change, if it is one of the calls that led to `at`
    failure: Failure | None = None  # the exception that it explains
    # A claim is dropped if more specific ones already explain all that it is about.
    about: Iterable[Hashable] = ()
    also_explains: Iterable[Hashable] = ()
    unless_explained: Iterable[Hashable] = ()  # or all of this, which it does not itself explain


@dataclass(frozen=True)
class Rule:
    name: str
    summary: str
    manual: str
    bad: str
    good: str
    check: Callable[[Flow], Iterator[Claim]]
    flags: str = ""  # that the bad example needs

    def page(self) -> str:
        """The manual page, as Markdown that also reads well as text."""
        magic = f"%%gradtrace {self.flags}".strip()
        parts = [f"# {self.name}", self.summary, textwrap.dedent(self.manual).strip()]
        for title, code in (("Reported", self.bad), ("Fixed", self.good)):
            parts.append(f"## {title}\n\n```python\n{magic}\n{textwrap.dedent(code).strip()}\n```")
        return "\n\n".join(parts) + "\n"


def first_passes(flow: Flow) -> list[Pass]:
    """A loop's passes mostly repeat: one for each line and set of leaves reached."""
    kinds: dict[Hashable, Pass] = {}
    for each in flow.passes:
        roots = tuple(root.site for root in flow.known(each.roots))
        kinds.setdefault((each.site, roots, len(each.leaves), len(each.grads)), each)
    return list(kinds.values())[:32]


def meant_to_learn(flow: Flow) -> list[Leaf]:
    """The leaves that are updated or, if nothing is, all that got a gradient."""
    reached = [leaf for leaf in flow.leaves.values() if leaf.passes]
    return [leaf for leaf in reached if leaf.optimizers or leaf.updated] or reached


def gets(subjects: Sequence[object]) -> str:
    return verb(subjects, "gets", "get")


def verb(subjects: Sequence[object], one: str, several: str) -> str:
    return one if len(subjects) == 1 else several


def to_finding(flow: Flow, rule: Rule, claim: Claim) -> Finding:
    site, label = claim.at
    if site == NOWHERE:
        site = next((s for s, _ in (*claim.after, *claim.before) if s != NOWHERE), NOWHERE)
    location = claim.caller or flow.location(site)
    seen = {location}

    def related(lines: Iterable[tuple[Location, str]]) -> list[Related]:
        kept = []
        for place, text in lines:
            if place.line and place not in seen:
                seen.add(place)
                kept.append(Related(place, text))
        return kept

    before = related((flow.location(each), text) for each, text in claim.before)
    after = related((flow.location(each), text) for each, text in claim.after)
    # Of the calls that led here, the one in the function where the story ends joins the two.
    end = next((flow.site(each) for each, _ in reversed(claim.after) if each != NOWHERE), None)
    calls = () if claim.caller else flow.site(site).callers
    joining = calls[: max(0, len(calls) - len(end.callers))] if end else calls
    callers = related((place, "called from here") for place in joining[-1:])
    nodes = [node for node in dict.fromkeys(claim.nodes) if node in flow.values]
    if len(nodes) > _MAX_NODES:
        nodes = nodes[: _MAX_NODES // 2] + nodes[-_MAX_NODES // 2 :]
    return Finding(
        rule.name,
        claim.severity,
        claim.message,
        location,
        claim.fix,
        label,
        (*before, *callers, *after),
        tuple(filter(None, claim.evidence)),
        tuple(nodes),
        len(before),
    )
