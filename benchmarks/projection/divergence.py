"""Finding shuffles that a warp reaches in parts, each of which then takes a slow path.

In a right kernel all lanes come to a shuffle. If the compiler has put it behind a branch that
depends on the lane, as it likes to for `upper ? a : b`, there is a copy on the other side too.
"""

import networkx as nx

from benchmarks.projection.flow import depths, loops
from benchmarks.projection.ptx import Program, Statement


def divergent_blocks(program: Program) -> set[int]:
    """The blocks with shuffles or votes on a side of such a branch, if both sides have some."""
    varying = _varying_registers([each for block in program.blocks for each in block.statements])
    meeting = {
        index
        for index, block in enumerate(program.blocks)
        if any(each.opcode == "meet" for each in block.statements)
    }
    bodies = [depths(loop).keys() for loop in loops(program.nest)]
    found: set[int] = set()
    for index in program.depths:
        block = program.blocks[index]
        leaves_loop = any(index in body and not body >= {*block.targets} for body in bodies)
        if block.targets and block.statements[-1].guard in varying and not leaves_loop:
            rest = nx.restricted_view(program.graph, [], list(program.graph.out_edges(index)))
            one, other = (({to} | nx.descendants(rest, to)) & meeting for to in block.targets)
            if one - other and other - one:
                found |= one ^ other
    return found


def _varying_registers(statements: list[Statement]) -> set[str]:
    """Those that are computed from the lane's index."""
    varying, before = {"%laneid", "%tid.x"}, 0
    while len(varying) > before:
        before = len(varying)
        for each in statements:
            results, sources = _results_and_sources(each)
            if varying & {*sources, each.guard} or each.opcode.startswith("atom"):
                varying.update(results)
    return varying


def _results_and_sources(statement: Statement) -> tuple[list[str], list[str]]:
    (kind, *words), operands = statement.opcode.split("."), statement.operands
    constant = int(operands[-1]) if operands and operands[-1].lstrip("-").isdigit() else 1
    drops_lane = (kind == "shr" and constant >= 5) or (kind == "and" and constant % 32 == 0)
    if kind in ("st", "bra", "meet", "barrier", "bar", "vote", "redux") or drops_lane:
        return [], []
    if kind == "shfl" and "idx" in words:
        return operands[:1], operands[3:4]
    count = len(operands) - 2 if kind == "ld" else 2 if kind == "unpack" else 1
    return operands[:count], operands[count:]
