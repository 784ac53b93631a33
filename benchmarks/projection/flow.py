"""Loops in a graph of basic blocks, which are numbered as they stand in the code."""

from __future__ import annotations

from collections.abc import Iterator

import networkx as nx

# Blocks and inner loops, each before those that it leads to. A loop begins with its header.
Nest = list["int | Nest"]


def nest(graph: nx.DiGraph, entry: int = 0) -> Nest:
    """The blocks that `entry` reaches, but for the edges that lead back to it."""
    inner = graph.subgraph({entry, *nx.descendants(graph, entry)}).copy()
    inner.remove_edges_from(list(inner.in_edges(entry)))
    parts = nx.condensation(inner)
    members = nx.get_node_attributes(parts, "members")
    result: Nest = []
    for part in nx.lexicographical_topological_sort(parts, key=lambda part: min(members[part])):
        blocks = members[part]
        header = min(b for b in blocks if b == entry or set(inner.predecessors(b)) - blocks)
        is_loop = len(blocks) > 1 or inner.has_edge(header, header)
        result.append(nest(inner.subgraph(blocks), header) if is_loop else header)
    return result


def depths(blocks: Nest, depth: int = 0) -> dict[int, int]:
    """How many loops lie around each block."""
    found: dict[int, int] = {}
    for item in blocks:
        found |= {item: depth} if isinstance(item, int) else depths(item, depth + 1)
    return found


def loops(blocks: Nest) -> Iterator[Nest]:
    for item in blocks:
        if not isinstance(item, int):
            yield item
            yield from loops(item)
