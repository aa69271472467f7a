from __future__ import annotations

from collections.abc import Iterator

from ..graph.flow import Flow
from .base import Claim, Rule


def check(flow: Flow) -> Iterator[Claim]:
    for bad in flow.recording.bad_backwards:
        name = f"`{bad.function}.backward`"
        nodes = [v.id for v in flow.values.values() if v.custom and v.site == bad.site][:1]
        if bad.fault == "overwrites":
            yield Claim(
                "warning",
                f"{name} overwrites the gradient that it is given, which other ops may share",
                (bad.site, "applies it"),
                "compute a new tensor, or `clone()` the incoming gradient first",
                bad,
                after=[(bad.backward_site, "the end of its backward")],
                nodes=nodes,
            )
        else:
            yield Claim(
                "error",
                f"{name} is not the derivative of its forward",
                (bad.site, "applies it"),
                "return the incoming gradient times the derivative, for each input. If the "
                "difference is "
                "meant, as in a straight-through estimator, add `# gradmagic: "
                "ignore[wrong-backward]`",
                bad,
                after=[(bad.backward_site, "gives another slope")],
                evidence=[bad.evidence],
                nodes=nodes,
            )
    for failure in flow.failures(
        "returned an incorrect number of gradients",
        "returned an invalid gradient",
        "returned a gradient different than None",
    ):
        backward = flow.pass_by_id.get(failure.backward)
        value = flow.values.get(backward.failed_at) if backward else None
        if value is not None and value.custom:
            yield Claim(
                "error",
                f"`{value.op}.backward` returns gradients that do not fit its inputs",
                (value.site, "applies it"),
                "return one gradient for each argument of forward, in its shape, and None for "
                "those that need none",
                failure,
                after=[(failure.site, "raises")],
                evidence=[failure.message.partition("\n")[0]],
                nodes=[value.id],
                failure=failure,
            )


RULE = Rule(
    "wrong-backward",
    "A custom backward overwrites its input or, under --verify, disagrees with its forward.",
    """
    Autograd trusts a custom `autograd.Function`. A backward that writes into the gradient it
    receives can corrupt other branches, and is always reported.

    With `--verify`, each of your Functions is also rerun once for each line that applies it, on
    copies of its inputs, and its backward is compared with finite differences. Random number
    generators are put back; other side effects of forward and backward happen again.
    """,
    bad="""
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return grad * 2 * ctx.saved_tensors[0] ** 2

    Cube.apply(torch.randn(4, requires_grad=True)).sum().backward()
    """,
    good="""
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return grad * 3 * ctx.saved_tensors[0] ** 2

    Cube.apply(torch.randn(4, requires_grad=True)).sum().backward()
    """,
    check=check,
    flags="--verify",
)
