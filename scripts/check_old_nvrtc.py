"""Compile every kernel under NVRTC 12.6, which PyTorch's build for drivers below 580 brings.

The tests use NVRTC 13. Run this with their Python: .venv/bin/python scripts/check_old_nvrtc.py
"""

import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / "build" / "nvrtc-12.6"
PACKAGES = ["nvidia-cuda-nvrtc-cu12==12.6.*", "cuda-bindings==12.9.*"]


def compile_all() -> None:
    """A spill costs only speed, so it is shown. The tests allow none under NVRTC 13."""
    from splatkit.kernels.cuda.catalogue import representative_kernels
    from splatkit.kernels.cuda.compiler import compile_kernel, nvrtc_version

    assert nvrtc_version() == (12, 6), nvrtc_version()
    kernels = representative_kernels()

    def compile_for(architecture: int) -> None:
        for kernel in kernels:
            module = compile_kernel(kernel, architecture)
            assert module.registers and "warning" not in module.log, module.log
            if module.spill_bytes:
                print(f"sm_{architecture} spills {module.spill_bytes} bytes in {kernel}")

    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_for, (75, 90)))
    print(f"{len(kernels)} kernels compile under NVRTC 12.6.")


def main() -> int:
    # NVRTC is looked for in an environment's own packages. All others can be this one's.
    venv.create(ENVIRONMENT, clear=True, symlinks=True)
    (packages,) = ENVIRONMENT.glob("lib/python*/site-packages")
    python = ENVIRONMENT / "bin" / "python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps"]
    subprocess.run([*install, *PACKAGES], check=True)
    (packages / "others.pth").write_text("\n".join(sys.path[1:]))
    inside = "from scripts.check_old_nvrtc import compile_all; compile_all()"
    return subprocess.call([python, "-c", inside], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
