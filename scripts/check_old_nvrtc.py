"""Compile every kernel under NVRTC 12.6, which PyTorch's build for drivers below 580 brings.

The tests use NVRTC 13. Run this with their Python: .venv/bin/python scripts/check_old_nvrtc.py
"""

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / "build" / "nvrtc-12.6"
PACKAGES = ["nvidia-cuda-nvrtc-cu12==12.6.*", "cuda-bindings==12.9.*"]
TESTS = """
import sys, pytest
from splatkit.kernels.cuda.compiler import nvrtc_version
assert nvrtc_version() == (12, 6), nvrtc_version()
sys.exit(pytest.main(["-q", "tests/kernels/cuda/test_catalogue.py", "-k", "compiles"]))
"""


def main() -> int:
    # NVRTC is looked for in an environment's own packages. All others can be this one's.
    venv.create(ENVIRONMENT, clear=True, symlinks=True)
    (packages,) = ENVIRONMENT.glob("lib/python*/site-packages")
    python = ENVIRONMENT / "bin" / "python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps"]
    subprocess.run([*install, *PACKAGES], check=True)
    (packages / "others.pth").write_text("\n".join(sys.path[1:]))
    return subprocess.call([python, "-c", TESTS], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
