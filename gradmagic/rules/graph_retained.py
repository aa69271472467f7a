from __future__ import annotations

from collections.abc import Iterator

from ..graph.flow import Flow
from .base import Claim, Rule


def check(flow: Flow) -> Iterator[Claim]:
    for pile in flow.recording.piles:
        if pile.consumed:
            continue
        holder = f"`{pile.holder}`" if pile.holder else "this line's result"
        latest = flow.values.get(pile.latest)
        is_number = latest is not None and not latest.shape
        size = pile.saved_bytes if pile.saved_bytes >= 2**14 else 0
        amount = f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"
        yield Claim(
            # Without a pass in between, the graphs may be meant for a backward in the next cell.
            "warning" if pile.trained else "note",
            f"{holder} keeps the graphs of {pile.count:,} iterations alive, and memory grows with "
            "each",
            (pile.site, "holds on to each graph"),
            f"keep only the numbers: `{'.item()' if is_number else '.detach()'}`"
            + "; compute what is not trained on under `torch.no_grad()`" * bool(size),
            pile,
            before=[(latest.site, "has a graph")] if latest else [],
            evidence=[f"they hold {amount} of saved tensors"] * bool(size),
            nodes=[pile.latest],
            about=["pile"] if pile is flow.recording.piles[0] else (),
        )


RULE = Rule(
    "graph-retained",
    "Graphs pile up in memory.",
    """
    A tensor keeps its whole graph alive. Adding losses into a total, appending them to a list, or
    folding a live result into a buffer therefore keeps one graph for every iteration.

    This is reported from five iterations on, if backward passes ran in between and no later pass
    used the pile. With no pass in between it is a note, from twenty results on.
    """,
    bad="""
    model, total = nn.Linear(3, 1), 0.0
    for batch in torch.randn(10, 8, 3):
        loss = model(batch).square().mean()
        loss.backward()
        total += loss
    """,
    good="""
    model, total = nn.Linear(3, 1), 0.0
    for batch in torch.randn(10, 8, 3):
        loss = model(batch).square().mean()
        loss.backward()
        total += loss.item()
    """,
    check=check,
)
