"""How many threads to use, and one OpenMP in the process.

On macOS, the wheels of PyTorch and of pycolmap each bring LLVM's `libomp.dylib`, and the second to
start aborts the process. Our own kernels use plain threads.
"""

import atexit
import importlib
import importlib.util
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from types import ModuleType

from splatkit.core.files import link_or_copy

_RUNTIME = "libomp.dylib"
_importing = threading.Lock()


def thread_count() -> int:
    """PyTorch's, for work that has no other reason to import it."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(asked) if asked.isdecimal() else os.cpu_count() or 1)


def import_with_one_openmp(package: str) -> ModuleType:
    """Import a package so that it uses PyTorch's OpenMP in place of any of its own.

    It finds its libraries beside itself, so it is imported from a twin of its folder, in which
    that one is a link to PyTorch's. What is installed does not change.
    """
    with _importing:
        if package in sys.modules:
            return importlib.import_module(package)
        torchs, own = _runtime_of("torch", f"lib/{_RUNTIME}"), _runtime_of(package, f"*/{_RUNTIME}")
        if not (torchs and own):
            return importlib.import_module(package)
        home, twins = own.parents[1], Path(tempfile.mkdtemp(prefix="splatkit-"))
        atexit.register(shutil.rmtree, twins, ignore_errors=True)
        # Hard links, since the loader looks beside the file that a symbolic one leads to.
        for file in home.rglob("*"):
            if file.is_file() and file != own:
                link_or_copy(file, twins / file.relative_to(home.parent))
        link = twins / own.relative_to(home.parent)
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(torchs.resolve())
        sys.path.insert(0, str(twins))
        try:
            return importlib.import_module(package)
        finally:
            sys.path.remove(str(twins))


def _runtime_of(package: str, pattern: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return next(Path(spec.origin).parent.glob(pattern), None) if spec and spec.origin else None
