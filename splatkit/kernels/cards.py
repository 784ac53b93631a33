"""This machine's NVIDIA card, and the build of PyTorch that fits it and its driver.

scripts/run.py asks before anything is installed, so this needs the standard library alone.
"""

import csv
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from splatkit.core.errors import InputError
from splatkit.core.terminal import command_line

OLDEST_ARCHITECTURE = 75
TESTED_TORCH = "2.13.0"
# By the major version of CUDA. Any minor version runs on these.
_OLDEST_DRIVER = {12: 525, 13: 580}
_BLACKWELL = 100
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_SMI_FINDS_NONE = 6
_NEW_DRIVER = f"Install NVIDIA's driver {_OLDEST_DRIVER[13]} or newer, and restart the machine"


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: tuple[int, int]

    def pip_arguments(self) -> list[str]:
        """The version's suffix makes pip replace another build of the same version."""
        name = "cu{}{}".format(*self.cuda)
        index = f"--extra-index-url=https://download.pytorch.org/whl/{name}"
        return [f"torch=={self.version}+{name}", *compiler_packages(*self.cuda), index]


# The first is also what PyPI has for Linux. PyTorch 2.11 was the last for CUDA 12.8.
BUILDS = (
    TorchBuild(TESTED_TORCH, (13, 0)),
    TorchBuild(TESTED_TORCH, (12, 6)),
    TorchBuild("2.11.0", (12, 8)),
)


def compiler_packages(major: int, minor: int) -> list[str]:
    """What compiles our kernels for a version of CUDA. PyTorch brings these on Linux alone."""
    library = "nvidia-cuda-nvrtc-cu12" if major == 12 else "nvidia-cuda-nvrtc"
    return [f"cuda-bindings=={major}.*", f"{library}=={major}.{minor}.*"]


def has_code_for(cuda: tuple[int, ...], architecture: int) -> bool:
    return architecture < _BLACKWELL or cuda >= (12, 8)


@dataclass(frozen=True)
class Card:
    """`driver` is its major version. `architecture` is the compute capability, 90 for 9.0."""

    name: str
    driver: int
    architecture: int

    def runs(self, cuda: tuple[int, ...]) -> bool:
        oldest = _OLDEST_DRIVER.get(cuda[0], 0)
        return self.driver >= oldest and has_code_for(cuda, self.architecture)

    def fitting_build(self) -> TorchBuild:
        if self.architecture < OLDEST_ARCHITECTURE:
            cause = (
                f"has compute capability {self.architecture / 10}, and the kernels need "
                f"{OLDEST_ARCHITECTURE / 10}"
            )
            raise InputError(self.name, cause, "Use a GeForce 16 or 20, a T4, or a newer card")
        for build in BUILDS:
            if self.runs(build.cuda):
                return build
        raise InputError(self.name, f"has driver {self.driver}, which is too old", _NEW_DRIVER)

    def check(self, torch_cuda: tuple[int, ...] | None, has_bindings: bool) -> None:
        """Refuses what is installed, with the command that mends it, unless that suits the card."""
        arguments = self.fitting_build().pip_arguments()
        if torch_cuda is None:
            cause = "this PyTorch has no CUDA"
        elif not self.runs(torch_cuda):
            version = ".".join(map(str, torch_cuda))
            cause = f"this PyTorch's CUDA {version} does not run on it with driver {self.driver}"
        elif not has_bindings:
            cause = "cuda-bindings is not installed"
            arguments = compiler_packages(*torch_cuda)
        else:
            return
        command = command_line(sys.executable, "-m", "pip", "install", *arguments)
        raise InputError(self.name, f"cannot be used, since {cause}", f"Run `{command}`")


def find_card() -> Card | None:
    """The newest one. A card without a working driver is an InputError."""
    try:
        try:
            rows = _ask_driver("name,driver_version,compute_cap")
        except subprocess.CalledProcessError:  # Drivers before 510 do not know the last field.
            rows = [[*row, OLDEST_ARCHITECTURE / 10] for row in _ask_driver("name,driver_version")]
        cards = [Card(n, int(d.split(".")[0]), round(10 * float(c))) for n, d, c in rows]
        return max(cards, key=lambda card: card.architecture, default=None)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        if getattr(error, "returncode", 0) == _SMI_FINDS_NONE or not _is_on_the_bus():
            return None
        said = (getattr(error, "stdout", None) or "nvidia-smi does not run").strip().splitlines()[0]
        remedy = f"{_NEW_DRIVER}; start a container with --gpus all"
        raise InputError("The NVIDIA card", f"has no working driver ({said})", remedy) from error


def _ask_driver(fields: str) -> list[list]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    done = subprocess.run(command, capture_output=True, errors="replace", timeout=30, check=True)
    return list(csv.reader(done.stdout.strip().splitlines(), skipinitialspace=True))


def _is_on_the_bus() -> bool:
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text("ascii") for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS):
                return True
    return False
