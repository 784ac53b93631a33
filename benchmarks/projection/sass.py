"""A kernel as compiled for an H100: its machine instructions and their loops."""

from __future__ import annotations

import functools
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import networkx as nx

from benchmarks.projection.flow import Nest, depths, loops, nest
from splatkit.kernels.cuda.compiler import compile_kernel
from splatkit.kernels.cuda.driver import Kernel

ARCHITECTURE = 90
_INSTRUCTION = re.compile(r"\s*/\*\w+\*/\s+(@\S+ )?\s*([\w.]+)(.*?)(?:`\((\S+)\))?\s*;")
# Their callers say more of what an instruction is for.
_PRIMITIVES = ("real.h", "vector.h", "dual.h", "half.cuh", "device.cuh")
_PLACE = re.compile(r'\s*//## File "(.*?)", line (\d+)')


@dataclass(frozen=True)
class Instruction:
    opcode: str
    is_conditional: bool
    target: str | None
    ptx_line: int
    source: str  # file:line

    @property
    def kind(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def is_slow_call(self) -> bool:
        return self.kind == "CALL" and "slowpath" in str(self.target)


class Listing:
    """The basic blocks of a kernel and of its subroutines.

    Attributes:
        nest: the usual path. It leaves out what runs only if a warp reaches a shuffle in parts,
            and the slow paths that IEEE division and square root take for zeros and extremes.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.module = compile_kernel(kernel, ARCHITECTURE)
        self.blocks: list[list[Instruction]] = [[]]
        self._labels: dict[str, int] = {}
        self._read(_disassembly(self.module.image)[kernel.name])
        self.graph = nx.DiGraph()
        self.graph.add_nodes_from(range(len(self.blocks)))
        slow = []
        for index, block in enumerate(self.blocks[:-1]):
            self.graph.add_edges_from((index, to) for to in self._successors(index, block))
            if block[-1].is_slow_call and not block[-1].is_conditional:
                slow.append(index)
        self.graph.remove_nodes_from(slow)
        self.nest = nest(self.graph)

    def instructions(self, blocks: Nest | None = None) -> list[Instruction]:
        """Those of some blocks, or of the usual path, and of the subroutines that these call."""
        found = []
        for index in depths(self.nest if blocks is None else blocks):
            for each in self.blocks[index]:
                found.append(each)
                if each.kind == "CALL" and not each.is_slow_call:
                    found += self.instructions(nest(self.graph, self._labels[str(each.target)]))
        return found

    def loops(self) -> list[Counter[str]]:
        """The kinds of instruction in each loop, without those of the loops inside it."""
        own = ([item for item in loop if isinstance(item, int)] for loop in loops(self.nest))
        return [Counter(each.kind for each in self.instructions([*blocks])) for blocks in own]

    def _read(self, text: str) -> None:
        ptx_line, source, callers = 0, "", []
        for line in text.splitlines():
            if place := _PLACE.match(line):
                if place[1].startswith(".nv_debug_ptx_txt"):
                    ptx_line = int(place[2])
                elif Path(place[1]).name not in _PRIMITIVES:
                    callers.append(f"{Path(place[1]).name}:{place[2]}")
            elif match := _INSTRUCTION.match(line):
                source, callers = callers[0] if callers else source, []
                guard, opcode, operands, target = match.groups()
                if opcode.startswith("CALL") and str(target).startswith(".L"):
                    opcode = "BRA"  # how the assembler leaves some long loops
                is_conditional = bool(guard or (opcode.startswith("BRA") and "P" in operands))
                self.blocks[-1].append(
                    Instruction(opcode, is_conditional, target, ptx_line, source)
                )
                if opcode.startswith(("BRA", "EXIT", "RET", "CALL")):
                    self.blocks.append([])
            elif line.endswith(":") and f"`({line[:-1]})" in text:
                if self.blocks[-1]:
                    self.blocks.append([])
                self._labels[line[:-1]] = len(self.blocks) - 1

    def _successors(self, index: int, block: list[Instruction]) -> list[int]:
        last = block[-1]
        if last.opcode.startswith("BRA.DIV") or last.kind not in ("BRA", "EXIT", "RET"):
            return [index + 1]
        taken = [self._labels[str(last.target)]] if last.kind == "BRA" else []
        return taken + [index + 1] * last.is_conditional


def disassembler() -> Path:
    """Raises `PackageNotFoundError` without the package."""
    files = metadata.files("nvidia-cuda-nvdisasm") or []
    return next(Path(file.locate()) for file in files if file.stem == "nvdisasm")


@functools.cache
def _disassembly(cubin: bytes) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "module.cubin")
        path.write_bytes(cubin)
        options = ["--print-code", "--print-line-info-inline", "--print-line-info-ptx"]
        text = subprocess.check_output([disassembler(), *options, path], text=True)
    parts = re.split(r"\.section\s+\.text\.(\w+)", text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))
