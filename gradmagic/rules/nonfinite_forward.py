from __future__ import annotations

import math
from collections.abc import Iterator

from ..graph import trails
from ..graph.flow import UNSEEN_OPS, Flow, how_many
from ..records import GIVEN, Failure, Pass, Severity, Value
from .base import Claim, Line, Rule

_ADVICE = {
    "log log2 log10 log1p": (
        "keep its input above zero; after a softmax or sigmoid use `log_softmax` or `logsigmoid`"
    ),
    "sqrt rsqrt pow": "keep its input in range, with `clamp_min(eps)`",
    "div truediv rdiv rtruediv reciprocal": (
        "keep the divisor away from zero, with `clamp_min(eps)` or `+ eps`"
    ),
    "exp expm1": "subtract the maximum first, or use `logsumexp`, `softmax` or `softplus`",
    "std var": "it needs at least two elements: skip such a batch, or pass `correction=0`",
    "mean nanmean cross_entropy nll_loss mse_loss": (
        "a mean over no elements is NaN: skip a batch in which nothing is selected"
    ),
    "softmax log_softmax multi_head_attention_forward": (
        "a row that is masked entirely gives NaN: leave one position unmasked, or mask with a "
        "large finite number"
    ),
    "acos asin atanh": "clamp its input strictly inside (-1, 1)",
    "mul": "0 × inf is NaN: select with `torch.where` or `masked_fill` in place of multiplying",
}


def check(flow: Flow) -> Iterator[Claim]:
    for backward in flow.passes:
        roots = [root for root in flow.known(backward.roots) if root.nans or root.infs]
        trail = trails.nonfinite_trail(flow, roots[0]) if roots else []
        if trail and not (backward.scaled and trail[0] is roots[0]):
            if not _is_aftermath(flow, trail[0]):
                yield _claim(flow, trail, "error", backward, None)
            return
    for failure in flow.recording.failures:
        bad = [value for value in flow.known(failure.subjects) if value.nans]
        if (
            bad
            and failure.fatal
            and not _is_aftermath(flow, (trail := trails.nonfinite_trail(flow, bad[0]))[0])
        ):
            yield _claim(flow, trail, "error", None, failure)
            return
    for value in flow.values.values():  # a loop may test its loss, and skip backward
        if value.nans and value.requires_grad and not value.shape and value.names:
            if not _is_aftermath(flow, (trail := trails.nonfinite_trail(flow, value))[0]):
                yield _claim(flow, trail, "note", None, None)
            return


def _is_aftermath(flow: Flow, origin: Value) -> bool:
    """Weights that an earlier NaN gradient has ruined."""
    leaf = flow.leaves.get(origin.leaf)
    return (
        leaf is not None
        and bool(leaf.updated)
        and leaf.peak == math.inf
        and any(
            not math.isfinite(p.leaves.get(leaf.id, 0))
            and not any(r.nans or r.infs for r in flow.known(p.roots))
            for p in flow.passes
        )
    )


def _claim(
    flow: Flow,
    trail: list[Value],
    severity: Severity,
    backward: Pass | None,
    failure: Failure | None,
) -> Claim:
    origin, end = trail[0], trail[-1]
    kind = "NaN" if origin.nans else "inf"
    share = f"{how_many(origin.nans or origin.infs)} of {origin.size:,} values are"
    share = share if origin.size > 1 else "the result is"
    amount = f"{share} {kind}"
    loss = flow.mention_loss(backward) if backward else flow.mention(end)
    consequence = f"{loss} is {'NaN' if end.nans else 'inf'}{flow.when(backward)}"
    fix = next((f for ops, f in _ADVICE.items() if origin.op.rstrip("_") in ops.split()), "")
    if origin.op in UNSEEN_OPS or origin.leaf or (not origin.evidence and not origin.inputs):
        source = flow.mention(origin, origin.site)
        message = f"{consequence}: {source} already holds {kind} when it is used"
        at: Line = (trail[1].site if origin.leaf and trail[1:] else origin.site, f"takes in {kind}")
        fix = (
            "drop or replace those entries before any op uses them (`isfinite`, `nan_to_num`); "
            "masking afterwards is too late"
        )
        leaf = flow.leaves.get(origin.leaf)
        if leaf is not None and leaf.updated and leaf.passes > 1:
            message = f"{consequence}: an update wrote {kind} into {source}, from a finite gradient"
            at = (leaf.update_site, f"{kind} is born here")
            fix = "check the learning rate and any division in the update"
            if origin.dtype == "float16":
                fix = (
                    "keep the weights in float32 and use autocast: in float16 an epsilon of 1e-8 "
                    "is 0"
                )
        elif origin.leaf:
            fix = (
                "the weights are already ruined: initialise them again, and trace the training "
                "from its start"
            )
    elif origin.evidence == GIVEN:
        message = f"{consequence}: `{origin.op}` is given {kind} as a constant"
        at, fix = (origin.site, f"writes {kind}"), "keep those entries out of the loss altogether"
    else:
        message, at = (
            f"{consequence}: `{origin.op}` gives the first {kind}",
            (origin.site, f"{kind} is born here"),
        )
        if origin.dtype == "float16" and not origin.nans:
            fix = "float16 overflows at 65504: compute this in float32 or bfloat16"
        amount += f", with {origin.evidence}" * bool(origin.evidence)
    turns = next((v for v in trail if v.nans), origin)
    after: list[Line] = [(turns.site, "the inf becomes NaN")] * (turns is not origin)
    after += [(backward.site, "spreads it to the gradients")] if backward else []
    after += [(failure.site, "raises")] if failure else []
    return Claim(
        severity,
        message,
        at,
        fix or "keep its inputs in the range where it is finite",
        backward or origin,
        after=after,
        evidence=[amount],
        nodes=[value.id for value in trail],
        failure=failure,
        unless_explained=["nonfinite"],
    )


RULE = Rule(
    "nonfinite-forward",
    "A NaN or inf is born in forward and reaches the loss.",
    """
    The first op whose result is not finite although its inputs are is shown, with those inputs, the
    number of values and the iteration. Later NaNs are its effects and are not reported again.

    A `-inf` mask, or any NaN that never reaches the loss, is not reported. `--stop-on-nan` stops
    before the optimizer writes the NaN into the weights.
    """,
    bad="""
    logits = torch.tensor([200.0, -200.0], requires_grad=True)
    loss = -logits.softmax(0).log()[1]
    loss.backward()
    """,
    good="""
    logits = torch.tensor([200.0, -200.0], requires_grad=True)
    loss = -logits.log_softmax(0)[1]
    loss.backward()
    """,
    check=check,
)
