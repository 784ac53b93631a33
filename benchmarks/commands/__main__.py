"""The CPU time of every command and public function, beside its floor and another version's.

    python -m benchmarks.commands FOLDER [--large CAPTURE MODEL] [--against PYTHON] [--cases REGEX]

Each case runs on one thread, on a small and a large input: from the shell as a whole process, and
from Python after its imports. The floor is what the work cannot cost less than: importing what it
needs, moving its bytes, decoding its photos and drawing its frames. Rows are ranked by their gap,
the seconds above the floor, in the other version where there is one.

FOLDER keeps the inputs and the other version's times; delete its against.json to take those anew.
Give both versions their bytecode first, as pip does. Needs Linux or macOS.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch

from benchmarks.commands import calls
from benchmarks.commands.cases import CASES, Case
from benchmarks.commands.floors import Floors
from benchmarks.commands.inputs import large_inputs, small_inputs

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
_QUICK = 0.7  # A process that takes less is timed three times.
# Seconds and bytes written, or None where a version cannot do it.
Timing = tuple[float, int] | None


def run_process(words: list[str], folder: str, status: int = 0) -> float | None:
    """Its children count too. A viewer is stopped once it gives its address."""
    environment = os.environ | _ONE_THREAD | {"SPLATKIT_CACHE": f"{folder}/cache"}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(words, env=environment, cwd=folder, **streams) as process:
        for line in process.stdout:
            if line.startswith(b"Open http"):
                process.send_signal(signal.SIGINT)
        _, ending, usage = os.wait4(process.pid, 0)
    return usage.ru_utime + usage.ru_stime if os.waitstatus_to_exitcode(ending) == status else None


@cache
def import_seconds(module: str) -> float:
    return min(run_process([sys.executable, "-c", f"import {module}"], "/") for _ in range(2))


def time_command(python: str, case: Case, inputs: dict) -> Timing:
    def once() -> Timing:
        with tempfile.TemporaryDirectory() as folder:
            words = f"{case.command} {case.flag * (python == sys.executable)}".split()
            words = [word.format(**inputs, out=f"{folder}/out") for word in words]
            Path(folder, "out").mkdir()
            seconds = run_process([python, "-m", "splatkit", *words], folder, case.status)
            return seconds and (seconds, calls.size_of(f"{folder}/out"))

    first = once()
    return min(first, once(), once()) if first and first[0] < _QUICK else first


def time_cases(python: str, chosen: dict[str, Case], inputs: dict) -> dict[str, Timing]:
    found = {
        key: time_command(python, case, inputs) for key, case in chosen.items() if "shell" in key
    }
    if statements := {key: case.call for key, case in chosen.items() if key not in found}:
        with tempfile.TemporaryDirectory() as folder:
            printed = subprocess.check_output(
                [python, calls.__file__],
                input=json.dumps([inputs, list(statements.values())]),
                env=os.environ | _ONE_THREAD | {"SPLATKIT_CACHE": folder},
                text=True,
            )
        found |= dict(zip(statements, json.loads(printed), strict=True))
    return found


def inputs_in(folder: Path, large: list[Path]) -> dict:
    if not (record := folder / "inputs.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        made = large_inputs(folder, *map(Path.absolute, large)) if large else small_inputs(folder)
        record.write_text(json.dumps(made))
    return json.loads(record.read_text())


def print_ranked(rows: list[tuple[str, float, float | None, float | None]]) -> None:
    def text(value: float | None) -> str:
        return "-" if value is None else f"{value:.3g}"

    print("| Case | Floor s | Other s | This s | Gap s | This / other |\n" + "|---" * 6 + "|")
    for key, floor, other, this in sorted(rows, key=lambda row: row[1] - (row[2] or row[3] or 0)):
        gap, ratio = this and this - floor, this and other and this / other
        print("|", " | ".join([key, *map(text, (floor, other, this, gap, ratio))]), "|")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--large", type=Path, nargs=2, metavar=("CAPTURE", "MODEL"))
    parser.add_argument("--against", metavar="PYTHON", help="of another version")
    parser.add_argument("--cases", default="", help="found in such as 'info ply, small, shell'")
    options = parser.parse_args()
    torch.set_num_threads(1)
    kept = options.folder / "against.json"
    others, rows = json.loads(kept.read_text()) if kept.exists() else {}, []
    for size, large in {"small": [], **({"large": options.large} if options.large else {})}.items():
        chosen = {
            key: case
            for case in CASES
            for way, what in (("shell", case.command), ("Python", case.call))
            if what and re.search(options.cases, key := f"{case.name}, {size}, {way}")
            if size == "small" or case.has_sizes
        }
        inputs = inputs_in(options.folder.absolute() / f"{size}-inputs", large)
        if options.against:
            missing = {key: case for key, case in chosen.items() if key not in others}
            others |= time_cases(options.against, missing, inputs)
            kept.write_text(json.dumps(others))
        floors = Floors(inputs)
        for key, timing in time_cases(sys.executable, chosen, inputs).items():
            (this, written), case = timing or (None, 0), chosen[key]
            floor = floors.of(case.floor, written)
            floor += import_seconds(case.needs) if "shell" in key else 0
            rows.append((key, floor, (others.get(key) or [None])[0], this))
    print_ranked(rows)
    return int(any(this is None for *_, this in rows))


if __name__ == "__main__":
    sys.exit(main())
