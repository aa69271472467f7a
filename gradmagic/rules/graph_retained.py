from __future__ import annotations

from ..diagnosis import causes
from .base import Rule, Story, Words


def _piled(say: Words, cause: causes.Piled) -> Story:
    pile, latest = say.event, cause.value
    holder = f"`{pile.holder}`" if pile.holder else "this line's result"
    fix = f"keep only the numbers: `{'.item()' if latest and not latest.shape else '.detach()'}`"
    evidence, many = [], f"{'at least ' if say.flow.learning.sampling else ''}{pile.count:,}"
    if (size := pile.saved_bytes) >= 2**14:
        amount = f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"
        evidence = [f"they hold {amount} of saved tensors"]
        fix += "; compute what is not trained on under `torch.no_grad()`"
    return Story(
        "",
        f"{holder} keeps the graphs of {many} iterations alive, and memory grows with each",
        label="holds on to each graph",
        fix=fix,
        before=[(latest.site, "has a graph")] if latest else [],
        evidence=evidence,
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
    words={causes.Piled: _piled},
)
