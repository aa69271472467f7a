from __future__ import annotations

from collections.abc import Iterator

from ..graph.flow import Flow, number
from .base import Claim, Rule


def check(flow: Flow) -> Iterator[Claim]:
    for alias in flow.recording.aliases:
        # Code that writes through the reference, or reads each new state, wants it to be live.
        if alias.written or alias.changes_used > 1 or alias.leaf not in flow.leaves:
            continue
        leaf = flow.leaves[alias.leaf]
        kept = f"`{alias.held_as}`" if alias.held_as else "the kept gradient"
        grad = f"`{name}.grad`" if (name := flow.name(leaf)) else "the tensor's .grad"
        yield Claim(
            "warning",
            f"{kept} changed after it was taken: it is {grad} itself, not a copy",
            (alias.site, "keeps a reference"),
            "keep a copy: `.grad.clone()`",
            alias,
            after=[
                (alias.changed_at, f"{alias.change} that same memory"),
                (alias.used_at, "uses the changed values"),
            ],
            evidence=[f"its norm was {number(alias.before)} and became {number(alias.after)}"],
            nodes=[leaf.value],
            also_explains=[("sum", leaf.id)] * (not leaf.updated),
        )


RULE = Rule(
    "grad-alias",
    "A kept reference to .grad changes under you.",
    """
    `g = w.grad` is the gradient's own memory, and so are `.data`, `.detach()` and `.numpy()` of it.
    The next `backward` adds to that memory and `zero_()` wipes it. This is reported if the
    reference is used after such a change, or was put aside and is still held, unused, at the end.
    """,
    bad="""
    w = torch.tensor([1.0, 2.0], requires_grad=True)
    history = []
    for power in (2, 3):
        (w**power).sum().backward()
        history.append(w.grad)
        w.grad.zero_()
    """,
    good="""
    w = torch.tensor([1.0, 2.0], requires_grad=True)
    history = []
    for power in (2, 3):
        (w**power).sum().backward()
        history.append(w.grad.clone())
        w.grad.zero_()
    """,
    check=check,
)
