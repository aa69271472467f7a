"""The graph that users get, with the attributes that docs/graph.md lists."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .flow import Flow, carries, severs

if TYPE_CHECKING:
    from .flow import Graph


def annotated_graph(flow: Flow) -> Graph:
    graph: Graph = type(flow.graph)()
    for node in flow.graph:
        value = flow.values[node]
        leaf = flow.leaves.get(value.leaf)
        backward = flow.latest_pass.get(node)
        norm = backward.grads[node] if backward else None
        if leaf and value.requires_grad:
            norm = leaf.norm
        graph.add_node(
            node,
            name=flow.name(leaf or value) or None,
            names=tuple(dict.fromkeys(name.text for name in value.names)),
            op=value.op,
            location=flow.location(value.site),
            module=value.module,
            step=value.step,
            shape=value.shape,
            dtype=value.dtype,
            device=value.device,
            requires_grad=value.requires_grad,
            is_leaf=bool(leaf and value.requires_grad),
            grad_norm=None if norm is None or norm < 0 else norm,
            memory=value.memory,
        )
    for start, end in flow.graph.edges:
        source, result = flow.values[start], flow.values[end]
        graph.add_edge(
            start,
            end,
            carries_grad=carries(source, result),
            cut=(result.cut or result.op) if severs(source, result) else None,
            inferred=start in result.inferred,
        )
    return graph
