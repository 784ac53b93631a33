"""Reading a kernel's PTX into the instructions that machine.cpp runs."""

from __future__ import annotations

import ctypes
import re
import struct
from dataclasses import dataclass, field

import networkx as nx
import numpy as np

from benchmarks.projection.flow import Nest, depths, nest

CONTROLS = ("", "bra", "meet", "barrier", "ret")
_SPECIALS = [f"%{name}.{axis}" for name in ("tid", "ctaid", "ntid", "nctaid") for axis in "xyz"]
_SPECIALS.append("%laneid")
# Every mask of lanes follows from `%lanemask_eq`, which is 1 shifted by the lane.
_LANE_MASKS = """
    shl.b32 %lanemask_eq, 1, %laneid; sub.u32 %lanemask_lt, %lanemask_eq, 1;
    or.b32 %lanemask_le, %lanemask_lt, %lanemask_eq;
    not.b32 %lanemask_ge, %lanemask_lt; not.b32 %lanemask_gt, %lanemask_le;
"""
_VARIABLE = re.compile(
    r"\.(global|const|shared|local|param) \.align (\d+) \.[usbf](\d+)\s+([\w$]+)(?:\[(\d+)\])?"
    r"(?: = \{?([^;}]*))?"
)
_STATEMENT = re.compile(r"[\s{}]*(?:([\w$]+):(?!:)|(?:@(!?)(\S+)\s+)?([\w.:]+)([^;]*);)")
# Directives, and what has no effect where blocks take turns.
_WITHOUT_EFFECT = (".", "membar", "fence", "nanosleep", "prefetch")


@dataclass
class Statement:
    opcode: str
    operands: list[str]
    guard: str | None = None
    negated: bool = False


@dataclass
class Block:
    """It ends with `ret`, or with a `bra` to one of two blocks, by their numbers."""

    statements: list[Statement] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)


class Program:
    """One kernel of a module.

    Attributes:
        block_of_line: which block each line of the PTX belongs to.
        registers: the number of each register. Constants and addresses have one too.
        initial: what each register holds at the start.
        parameter: the memory that the kernel reads its arguments from.
    """

    def __init__(self, cubin: bytes, name: str) -> None:
        module = _embedded_ptx(cubin)
        begin = module.index(f".entry {name}(")
        body = module.index("\n{", begin)
        following = re.compile(r"\.entry |\.func |\.section").search(module, body)
        end = following.start() if following else len(module)
        self.registers = {special: index for index, special in enumerate(_SPECIALS)}
        self.initial = [0] * len(_SPECIALS)
        self.bytes = {"shared": 0, "local": 0}
        self._addresses: dict[str, int] = {"WARP_SZ": 32}
        self._memory: list[np.ndarray] = []
        self._place_variables(module[:end], module[begin:end])
        self.blocks, self.block_of_line = _read_blocks(module, body, end)
        self.graph = nx.DiGraph(
            (index, target) for index, block in enumerate(self.blocks) for target in block.targets
        )
        self.graph.add_node(0)
        self.nest = nest(self.graph)
        self.depths = depths(self.nest)

    def layout(self) -> tuple[list[tuple[Statement, list[int]]], dict[int, int]]:
        """Statements with their operands' numbers, and where each block begins among them.

        A block stands after all that lead to it, and a loop has one way back, at its end. The
        lowest program counter is then always that of the lanes which the others should wait for.
        """
        placed: list[tuple[Statement, list[tuple[int, bool]]]] = []
        starts: dict[tuple[int, bool], int] = {}

        def place(items: Nest, headers: list[int | Nest]) -> None:
            for item in items:
                if isinstance(item, int):
                    starts[item, False] = len(placed)
                    targets = [(to, to in headers) for to in self.blocks[item].targets]
                    placed.extend((each, targets) for each in self.blocks[item].statements)
                else:
                    place(item, [*headers, header := min(depths(item[:1]))])
                    starts[header, True] = len(placed)
                    placed.append((Statement("bra", []), [(header, False)] * 2))

        place(self.nest, [])
        numbered = [
            (
                each,
                [starts[to] for to in targets]
                if each.opcode == "bra"
                else [*map(self.register, each.operands)],
            )
            for each, targets in placed
        ]
        return numbered, {block: at for (block, back), at in starts.items() if not back}

    def register(self, operand: str) -> int:
        if operand not in self.registers:
            self.registers[operand] = len(self.initial)
            is_number = operand[0].isdigit() or operand[0] == "-"
            self.initial.append(_number(operand) if is_number else self._addresses.get(operand, 0))
        return self.registers[operand]

    def _place_variables(self, module: str, kernel: str) -> None:
        used = set(re.findall(r"[\w$]+", kernel))
        for space, _, size, name, count, values in _VARIABLE.findall(module):
            if name not in used:
                continue
            if space in self.bytes:
                self._addresses[name] = self.bytes[space]
                self.bytes[space] += -(-int(size) // 8 * int(count or 1) // 16) * 16
                continue
            memory = np.zeros(int(count or 1), f"u{int(size) // 8}")
            numbers = [_number(value) % 2 ** int(size) for value in values.split(",") if value]
            memory[: len(numbers)] = numbers
            self._memory.append(memory)
            self._addresses[name] = memory.ctypes.data
            if space == "param":
                self.parameter = (ctypes.c_char * memory.nbytes).from_buffer(memory)


def _embedded_ptx(cubin: bytes) -> str:
    """A cubin with line information holds its PTX in a section of ELF, a string to a line."""
    table, count, names = struct.unpack_from("<Q12xHH", cubin, 0x28)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + 64 * index) for index in range(count)]
    for name, start, size in sections:
        if cubin.startswith(b".nv_debug_ptx_txt", sections[names][1] + name):
            return cubin[start : start + size].replace(b"\0", b"\n").decode()
    raise ValueError("the cubin was compiled without line information")


def _read_blocks(module: str, begin: int, end: int) -> tuple[list[Block], dict[int, int]]:
    blocks, labels, block_of_line = [Block()], {}, {}
    line = module.count("\n", 0, begin) + 1
    for match in _STATEMENT.finditer(_LANE_MASKS.replace("\n", " ") + module[begin:end]):
        line += match[0].count("\n")
        label, negated, guard, opcode, operands = match.groups()
        if label:
            blocks.append(Block())
            labels[label] = len(blocks) - 1
        elif not opcode.startswith(_WITHOUT_EFFECT):
            block_of_line[line] = len(blocks) - 1
            for name, names in _lower(opcode, operands):
                blocks[-1].statements.append(Statement(name, names, guard, bool(negated)))
            if opcode.startswith("bra"):
                blocks.append(Block())
    for index, block in enumerate(blocks):
        last = block.statements[-1] if block.statements else Statement("", [])
        if last.opcode == "bra":
            target = labels[last.operands[0]]
            block.targets = [target, index + 1 if last.guard else target]
        elif last.opcode != "ret" or last.guard:
            block.statements.append(Statement("bra", []))
            block.targets = [index + 1] * 2
    return blocks, block_of_line


def _lower(opcode: str, text: str) -> list[tuple[str, list[str]]]:
    """A statement as simpler ones, whose operands are a flat list."""
    text = re.sub(r"\[([^]+]*)\]", r"[\1+0]", text)
    operands = re.findall(r"[^\s,{}\[\]+|]+", text)
    before = [("not.pred", [name, name[1:]]) for name in operands if name[0] == "!"]
    kind, *words = opcode.replace("barrier", "bar").replace(".cta", "").split(".")
    if kind in ("bra", "ret", "exit"):
        return [("bra" if kind == "bra" else "ret", operands)]
    if kind == "mov" and "{" in text:
        if len(operands) != 3:
            raise NotImplementedError(f"{opcode} {text}")
        return [(f"{'unpack' if text.lstrip()[0] == '{' else 'pack'}.{words[0]}", operands)]
    if kind == "red":
        results = 4 if "v4" in words else 2 if "v2" in words else 1
        return [(opcode.replace("red", "atom", 1), ["_"] * results + operands)]
    if kind == "bar" and words[0] == "warp":
        return [("meet", ["0", *operands])]
    if kind == "bar" and words[0] == "red":
        return [*before, ("barrier", operands[-1:]), (".".join([kind, *words]), operands)]
    if kind == "bar" and words[0] == "sync" and len(operands) == 1:
        return [("barrier", ["0"])]
    if kind == "shfl":
        operands[1:1] = [] if "|" in text else ["_"]
        return [("meet", [operands[2], operands[-1]]), (opcode, operands)]
    if kind in ("vote", "match", "redux"):
        return [*before, ("meet", operands[1:]), (opcode, operands)]
    if "|" in text:
        raise NotImplementedError(f"{opcode} {text}")
    return [*before, (opcode, operands)]


def _number(text: str) -> int:
    text = text.strip().rstrip("U")
    return int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text, 0) % 2**64
