"""The `Driver` that runs each kernel's PTX on the CPU, and counts what an H100 would do."""

from __future__ import annotations

import ctypes
import functools
import os
import shlex
import statistics
import subprocess
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from benchmarks.projection import operations
from benchmarks.projection.flow import depths
from benchmarks.projection.ptx import CONTROLS, Program
from benchmarks.projection.sass import Listing
from splatkit.core.files import atomic_path
from splatkit.kernels.cpu import describe_processor
from splatkit.kernels.cuda.driver import Command, CommandDriver, Kernel, Launch, Zero
from splatkit.kernels.cuda.sources import fingerprint

SECTOR_BYTES = 32
# The instructions that a part of a warp adds when it reaches a shuffle without the rest.
DIVERGENCE_COST = 7

_HERE = Path(__file__).resolve().parent
_OPTIONS = ["-std=c++17", "-O3", "-march=native", "-fwrapv", "-fno-strict-aliasing"]
_OPTIONS += ["-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-w", "-fPIC", "-shared"]
_INSTRUCTION = np.dtype(
    [
        ("operation", "u8"),
        *((name, "i4") for name in ("control", "guard", "negated")),
        ("operands", "i4", 11),
        ("cost", "f8"),
        ("runs", "u8"),
    ]
)
# One of these comes of one line of PTX, unless the assembler has copied the code around it.
_LANDMARKS = ("LDS", "STS", "LDG", "STG", "SHFL", "VOTE", "MUFU", "REDG", "ATOMS", "FFMA", "HFMA2")
_functions: dict[str, int] = {}
_one_launch_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Counts:
    """Of one launch. Memory is global memory, in sectors.

    Attributes:
        instructions: issued by all warps.
        divergent: how often a part of a warp reached a shuffle or a vote without the rest.
        wavefronts: turns of the pipe to L1 and shared memory: one for a shuffle, for four sectors,
            or for a word from each bank.
        read, written: distinct sectors. One that the launch wrote first does not count as read.
        requested: the sum of the sectors that each instruction of each warp touched.
        atomics: those of them that atomics touched, once more for each repeated address.
        busiest_atomic: the most that one sector got of these.
    """

    instructions: float = 0
    longest_warp: float = 0
    divergent: float = 0
    wavefronts: float = 0
    read: float = 0
    written: float = 0
    requested: float = 0
    atomics: float = 0
    busiest_atomic: float = 0


class Launched(NamedTuple):
    name: str
    counts: Counts
    lines: Counter[str]  # the instructions issued for each line of source


class CountingDriver(CommandDriver):
    """Runs kernels on CPU tensors.

    Blocks run one after another, so one that waits for a later block waits for ever, and the first
    would take all the work of a queue.
    """

    def __init__(self) -> None:
        super().__init__()
        self._launches: list[Launched] = []

    def take(self) -> list[Launched]:
        """The commands that have run since the last call."""
        launches, self._launches = self._launches, []
        return launches

    def _reaches(self, tensor: Tensor) -> bool:
        return tensor.is_cpu

    def _run(self, command: Command) -> None:
        if isinstance(command, Zero):
            ctypes.memset(command.tensor.data_ptr(), 0, command.tensor.nbytes)
            sectors = -(-command.tensor.nbytes // SECTOR_BYTES)
            counts = Counts(written=sectors, requested=sectors)
            self._launches.append(Launched("(memset)", counts, Counter()))
        else:
            with _one_launch_at_a_time:
                self._launches.append(_load(command.kernel).run(command))

    def _bundle(self, commands: Sequence[Command]) -> Callable[[], None]:
        def run_all() -> None:
            for command in commands:
                self._run(command)

        return run_all


class _Loaded:
    def __init__(self, kernel: Kernel) -> None:
        listing = Listing(kernel)
        self._program = program = Program(listing.module.image, kernel.name)
        statements, starts = program.layout()
        _define({each.opcode for each, _ in statements} - {*CONTROLS})
        self._code = np.zeros(len(statements), _INSTRUCTION)
        for row, (each, operands) in zip(self._code, statements, strict=True):
            row["operation"] = _functions.get(each.opcode, 0)
            row["control"] = CONTROLS.index(each.opcode) if each.opcode in CONTROLS else 0
            row["guard"] = program.register(each.guard) if each.guard else -1
            row["negated"] = each.negated
            row["operands"][: len(operands)] = operands
        self._costs = [(starts[block], at, cost) for block, at, cost in _costs(listing, program)]
        for start, _, cost in self._costs:
            self._code["cost"][start] += cost

    def run(self, launch: Launch) -> Launched:
        program = self._program
        program.parameter.raw = launch.struct
        self._code["runs"] = 0
        counts = (ctypes.c_double * len(Counts.__dataclass_fields__))()
        ended = _machine().launch(
            self._code.ctypes,
            (ctypes.c_uint64 * len(program.initial))(*program.initial),
            len(program.initial),
            program.bytes["shared"],
            program.bytes["local"],
            (ctypes.c_uint32 * 3)(*launch.grid),
            (ctypes.c_uint32 * 3)(*launch.block),
            ctypes.c_double(DIVERGENCE_COST),
            counts,
        )
        if not ended:
            raise RuntimeError(f"{launch.kernel.name}: lanes wait for others that never come")
        runs, lines = self._code["runs"].tolist(), Counter[str]()
        for start, source, cost in self._costs:
            lines[source] += runs[start] * cost
        return Launched(launch.kernel.name, Counts(*counts), lines)


def _costs(listing: Listing, program: Program) -> list[tuple[int, str, float]]:
    """Each machine instruction as the PTX block that it runs with, its source, and its share.

    The assembler moves code out of loops and into branches, so a block of machine code goes as a
    whole with the PTX block that most of it came from, among those inside as many loops. Where the
    assembler has unrolled a loop, the copies share its turns.
    """
    block_of = {line: b for line, b in program.block_of_line.items() if b in program.depths}
    copies = defaultdict(list)
    marks = Counter((i.ptx_line, i.kind) for i in listing.instructions() if i.kind in _LANDMARKS)
    for line in {line for line, _ in marks}:
        copies[block_of.get(line)].append(min(filter(None, (marks[line, k] for k in _LANDMARKS))))
    costs, owner = [], 0
    for index, depth in depths(listing.nest).items():
        votes = Counter(
            block_of[each.ptx_line]
            for each in listing.blocks[index]
            if each.ptx_line in block_of and (not each.is_conditional or each.target)
        )
        owner = max(votes, key=lambda b: (program.depths[b] == depth, votes[b]), default=owner)
        share = 1 / statistics.median_low(copies[owner] or [1]) if program.depths[owner] else 1
        costs += [(owner, each.source, share) for each in listing.instructions([index])]
    return costs


_load = functools.cache(_Loaded)


def _define(opcodes: set[str]) -> None:
    if new := sorted(opcodes - _functions.keys()):
        library = _library('#include "warp.h"\n' + "".join(map(operations.definition, new)))
        for opcode in new:
            function = library[operations.symbol(opcode)]
            _functions[opcode] = ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _machine() -> ctypes.CDLL:
    library = _library((_HERE / "machine.cpp").read_text(encoding="utf-8"))
    library.launch.restype = ctypes.c_bool
    return library


def _library(source: str) -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CXX", "c++")), *_OPTIONS, "-x", "c++", "-"]
    header = (_HERE / "warp.h").read_text(encoding="utf-8")
    key = fingerprint(command, describe_processor(), header, source)
    path = _HERE.parents[1] / "build" / "projection" / f"{key}.so"
    if not path.exists():
        with atomic_path(path) as partial:
            subprocess.run(
                [*command, "-I", _HERE, "-o", partial], input=source.encode(), check=True
            )
    return ctypes.CDLL(str(path))
