from __future__ import annotations

from collections.abc import Iterator

from ..graph.flow import Flow
from .base import Claim, Rule


def check(flow: Flow) -> Iterator[Claim]:
    yield from _read_too_early(flow)
    for failure in flow.recording.failures:
        backward = flow.pass_by_id.get(failure.backward)
        subjects, text = flow.known(failure.subjects), failure.message
        if not failure.fatal:
            continue
        if backward is not None and "implicitly created only for" in text and subjects:
            root = subjects[0]
            what = f"has shape {list(root.shape)}" if "real" not in text else "is complex"
            yield Claim(
                "error",
                f"backward needs one real number, and {flow.mention(root, failure.site)} {what}",
                (failure.site, "raises"),
                "reduce it with `.sum()` or `.mean()`, or pass a `gradient` of its shape",
                failure,
                before=[(root.site, "makes it")],
                nodes=[root.id],
                failure=failure,
            )
        elif "Inference tensors cannot be saved for backward" in text:
            made = next((v for v in subjects if v.cut_site >= 0), None)
            yield Claim(
                "error",
                f"`{failure.op}` has to save a tensor that was made under inference_mode",
                (made.cut_site, "makes inference tensors") if made else (failure.site, "raises"),
                "use `torch.no_grad()` there, or `.clone()` the tensor outside the block",
                failure,
                after=[(failure.site, "raises")],
                nodes=failure.subjects,
                failure=failure,
            )
        elif backward is not None and (value := flow.values.get(backward.failed_at)):
            yield Claim(
                "error",
                f"backward raises {failure.kind} at the step for `{value.op}`",
                (value.site, "the last op that backward reached"),
                "check this op's inputs, and any hook on it, against the message",
                failure,
                after=[(failure.site, "raises")],
                evidence=[text.partition("\n")[0][:200]],
                nodes=[value.id],
                failure=failure,
            )


def _read_too_early(flow: Flow) -> Iterator[Claim]:
    found = flow.fatal_read()
    leaf = flow.leaves.get(found[1].leaf) if found else None
    if found is None or leaf is None or not leaf.requires_grad:
        return
    reason = "it has been cleared" if leaf.passes else "no backward pass has reached it yet"
    yield Claim(
        "error",
        f"the .grad of {flow.mention(leaf)} is None: {reason}",
        (found[0].site, "reads None"),
        "use it between `backward()` and `zero_grad()`; to clear it, assign `.grad = None`",
        found[0],
        before=[(leaf.cleared_at, "clears it")],
        nodes=[leaf.value],
        unless_explained=[("leaf", leaf.id)],
    )


RULE = Rule(
    "autograd-error",
    "Autograd raised an error that no other rule explains.",
    """
    The cell ended in an error from autograd: a loss with more than one element, an inference tensor
    in a graph, a `.grad` that is used before backward has filled it, or an exception inside a
    backward step. For the last, the forward line of that step is shown, which the traceback does
    not have.
    """,
    bad="""
    x = torch.randn(3, requires_grad=True)
    x.square().backward()
    """,
    good="""
    x = torch.randn(3, requires_grad=True)
    x.square().sum().backward()
    """,
    check=check,
)
