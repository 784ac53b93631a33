"""Check and time the CUDA kernels on a machine where nothing is installed or built.

It compiles every kernel, runs each against its reference, trains a scene, and times a step, render
and Player. It needs Python 3.12, torch 2.11, numpy, safetensors, Pillow, filelock and
cuda-bindings; --device emulated also needs a C++ compiler and NVRTC, and its times mean nothing.
"""

from __future__ import annotations

import argparse
import json
import re
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from splatkit.core import resources  # noqa: E402
from splatkit.core.errors import InputError, RunFailed  # noqa: E402
from splatkit.core.files import write_text  # noqa: E402


class Report:
    """The JSON file. It is written after each finding, and says `ok` only once all are in."""

    def __init__(self, path: Path, **facts: Any) -> None:
        self._path, self.failures = path, []
        self.found = {"ok": False, "failures": self.failures, "seconds": {}, **facts}
        self.add(psnr=None, kernels_per_step=None, kernels=[], checks=[])

    def add(self, **findings: Any) -> None:
        self.found |= findings
        write_text(self._path, json.dumps(self.found, indent=1) + "\n")

    def fail(self, why: str) -> None:
        print(f"FAIL  {why}", flush=True)
        self.failures.append(why)
        self.add()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """A failure ends this stage alone. After a crash, the file's `stage` says where it was."""
        self.add(stage=name)
        began = time.perf_counter()
        try:
            yield
        except (InputError, RunFailed) as error:
            self.fail(f"{name}: {error}")
        except Exception:
            self.fail(f"{name}: {traceback.format_exc()}")
        self.found["seconds"][name] = round(time.perf_counter() - began, 2)


def redefine(constants: dict[str, int], folder: Path) -> None:
    """Use a copy of cuda/ in `folder`, in which these `constexpr int`s have other values."""
    shutil.copytree(ROOT / "cuda", folder / "cuda")
    sources = [
        path for path in (folder / "cuda").rglob("*") if path.suffix in (".h", ".cuh", ".cu")
    ]
    for name, value in constants.items():
        definition = re.compile(rf"(?<=constexpr int {name} = )[^;]+")
        holders = [path for path in sources if definition.search(path.read_text("utf-8"))]
        if not holders:
            raise InputError(f"--define {name}", "is no constexpr int of cuda/", "Name one")
        for path in holders:
            path.write_text(definition.sub(str(value), path.read_text("utf-8")), "utf-8")
    resources._PACKAGE = folder / "splatkit"


def read_plain_text_only() -> None:
    """Stand in for the two libraries that read text: the capture must be UTF-8 and strict JSON."""
    from splatkit.core import text

    text.encoding_of = lambda data: "utf-8"
    sys.modules["pyjson5"] = SimpleNamespace(loads=json.loads, Json5Exception=())


def definition(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if not name.isidentifier():
        raise ValueError(text)
    return name, int(value)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.json")
    parser.add_argument("--device", choices=["cuda", "emulated"], default="cuda")
    parser.add_argument("--scene", type=Path, metavar="DIR", help="a posed, undistorted capture")
    parser.add_argument(
        "--define",
        type=definition,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="another value for a constexpr int of cuda/",
    )
    parser.add_argument(
        "--step-only", action="store_true", help="check only the kernels of a step, when tuning"
    )
    parser.add_argument("--small", action="store_true", help="a tiny scene, for sanitizers")
    flags = parser.parse_args()
    defines, emulated = dict(flags.define), flags.device == "emulated"
    try:
        report = Report(flags.out, device=flags.device, defines=defines, step_only=flags.step_only)
    except InputError as error:
        parser.error(str(error))

    with tempfile.TemporaryDirectory() as name, report.stage("all"), ExitStack() as stack:
        if defines:
            redefine(defines, Path(name))
        read_plain_text_only()
        # Only now, since modules read constants as they are imported.
        from scripts.gpu_stages import run_stages

        if emulated:
            from tests.stand_in import stand_in_gpu

            stack.enter_context(stand_in_gpu())
        run_stages(report, Path(name), flags.scene, emulated or flags.small, flags.step_only)
    report.add(ok=not report.failures, stage="done")
    print(f"{'Failed' if report.failures else 'Passed'}. {flags.out} has the figures.")
    return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(main())
