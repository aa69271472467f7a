"""Runs the rules, and keeps one finding for each cause. docs/adding-a-rule.md is the guide."""

from __future__ import annotations

import difflib
import importlib
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from ..graph.flow import Flow
from ..records import SEVERITIES, Finding
from .base import Claim, Rule, to_finding

# Where two rules could explain the same symptom, the earlier one does.
_MODULES = """
    inplace_forbidden backward_twice inplace_saved inplace_silent wrong_backward nonleaf_grad
    graph_cut frozen optimizer_mismatch unused_parameter grad_discarded step_without_grad
    grad_alias stale_grad exploding_grad nonfinite_forward nonfinite_grad zero_gradient
    vanishing_grad graph_retained autograd_error
"""
RULES: dict[str, Rule] = {
    rule.name: rule
    for rule in (importlib.import_module(f"{__name__}.{name}").RULE for name in _MODULES.split())
}
_IGNORE_COMMENT = re.compile(r"#\s*gradmagic:\s*ignore(?:\s*\[([^\]]*)\])?", re.IGNORECASE)


@dataclass
class Diagnosis:
    finding: Finding
    steps: set[int]  # that have to stay in the recording for the finding to stand


def named(name: str) -> Rule:
    if (spelled := _spelled(name)) in RULES:
        return RULES[spelled]
    close = difflib.get_close_matches(spelled, RULES, 3, 0.5)
    hint = (
        f"Did you mean {' or '.join(close)}?"
        if close
        else f"The rules: {', '.join(sorted(RULES))}."
    )
    raise ValueError(f"There is no rule {name!r}. {hint}")


def explain(name: str = "") -> str:
    """A rule's manual page, or the list of rules."""
    if name:
        return named(name).page().rstrip()
    width = max(map(len, RULES))
    return "\n".join(f"{each:<{width}}  {RULES[each].summary}" for each in sorted(RULES))


def diagnose(
    flow: Flow, ignore: frozenset[str], on_fault: Callable[[Exception], None]
) -> list[Diagnosis]:
    claims: list[tuple[Rule, Claim]] = []
    for rule in RULES.values():
        try:
            claims += [(rule, claim) for claim in rule.check(flow)]
        except Exception as error:
            on_fault(error)
    explained: set[Hashable] = set()
    ranked = []
    for rule, claim in sorted(claims, key=lambda each: each[1].severity == "note"):
        finding = to_finding(flow, rule, claim)
        about = {*claim.about, *([("failure", claim.failure.id)] if claim.failure else [])}
        line = (rule.name, finding.location)
        fatal = claim.failure is not None and claim.failure.fatal
        covered = any(each and each <= explained for each in (about, set(claim.unless_explained)))
        is_new = line not in explained and not covered
        if fatal and claim.failure is not None:
            is_new = ("failure", claim.failure.id) not in explained
        if is_new or line in explained:
            explained |= {line, *about, *claim.also_explains}
        # An ignored cause still accounts for its effects.
        if is_new and rule.name not in ignore and not _is_ignored(flow, finding):
            steps = {
                claim.moment.step,
                *(v.step for v in flow.known(claim.nodes[:1]) + flow.known(claim.nodes[-1:])),
            }
            order = (not fatal, SEVERITIES.index(claim.severity), claim.moment.id)
            ranked.append((order, Diagnosis(finding, steps)))
    return [diagnosis for _, diagnosis in sorted(ranked, key=lambda each: each[0])]


def _spelled(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _is_ignored(flow: Flow, finding: Finding) -> bool:
    for location in (finding.location, *(each.location for each in finding.related)):
        if found := _IGNORE_COMMENT.search(location.source):
            names = [_spelled(name) for name in (found[1] or "").split(",") if name.strip()]
            if finding.rule in names or (not names and location == finding.location):
                return True
            for name in set(names) - RULES.keys():
                try:
                    named(name)
                except ValueError as error:
                    gap = f"The comment at {location} ignores nothing. {error}"
                    flow.recording.gaps[:] = dict.fromkeys([*flow.recording.gaps, gap])
    return False
