"""splatkit doctor"""

from __future__ import annotations

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

from splatkit import __version__
from splatkit.cli.parsing import parse
from splatkit.core.errors import log
from splatkit.kernels.errors import NoCpuKernels

if TYPE_CHECKING:
    from splatkit.training.doctor import Check


@dataclass(frozen=True)
class Flags:
    """Run every kernel on this machine against its reference. Exits with 1 if any disagrees."""

    device: str = "all"
    """all, cpu, cuda or cuda:N."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(Flags, "doctor", arguments)
    import torch

    from splatkit.kernels.backend import backend_for, choose_device, describe_device
    from splatkit.kernels.readiness import has_usable_gpu
    from splatkit.training.doctor import checks
    from splatkit.training.paged.checks import paging_checks

    names = [flags.device]
    if flags.device == "all":
        names = [f"cuda:{i}" for i in range(torch.cuda.device_count())] if has_usable_gpu() else []
        try:
            backend_for(torch.device("cpu"))
            names.insert(0, "cpu")
        except NoCpuKernels as error:
            if not names:
                raise
            log.warning("%s", error)
    devices = [choose_device(name) for name in names]
    print(
        f"splatkit {__version__}, Python {platform.python_version()}, PyTorch {torch.__version__}"
    )
    failures = 0
    for device in devices:
        print(f"{device}: {describe_device(device)}")
        failures += sum(
            not _passes(check) for check in chain(checks(device), paging_checks(device))
        )
    if not torch.cuda.device_count():
        print(
            f"No GPU: {'PyTorch finds none' if torch.version.cuda else 'this PyTorch has no CUDA'}."
        )
    print(f"{failures} checks failed." if failures else "All checks passed.")
    return 1 if failures else 0


def _passes(check: Check) -> bool:
    try:
        worst, error = check.worst()
    except Exception as failure:  # The other checks may still say where the fault lies.
        print(f"  FAIL  {check.name}: {failure}")
        return False
    passed = error < check.tolerance
    print(f"  {'ok  ' if passed else 'FAIL'}  {check.name:52} {error:.0e} ({worst})", flush=True)
    return passed
