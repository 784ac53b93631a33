"""What Windows and macOS do otherwise, acted out on any system."""

import errno
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import splatkit
from splatkit.core import files
from splatkit.kernels.failures import plain_failure
from splatkit.placements.sharded.cluster import Job, file_store, meet


def windows_error(code, number=errno.EINVAL):
    error = OSError(number, "as Windows words it")
    error.winerror = code
    return error


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 400 bytes."),
        RuntimeError("bad allocation"),
        RuntimeError("Could not allocate memory for Tensor SizesAndStrides!"),
        windows_error(1455),
    ],
)
def test_running_out_of_memory_in_the_words_of_windows(error):
    assert plain_failure(error) == "Memory ran out."
    assert plain_failure(windows_error(87)) is None


def test_running_out_of_memory_on_this_system():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**55)
    assert plain_failure(caught.value) == "Memory ran out."


@pytest.fixture
def held(tmp_path, monkeypatch):
    """A file that is open, which Windows will not replace."""
    (path := tmp_path / "checkpoint").write_text("old")
    replace = Path.replace

    def as_on_windows(source, target):
        if not reader.closed:
            raise windows_error(5, errno.EACCES)
        return replace(source, target)

    if sys.platform != "win32":
        monkeypatch.setattr(Path, "replace", as_on_windows)
    with path.open() as reader:
        yield path, reader


def test_a_save_waits_for_a_reader(held):
    path, reader = held
    threading.Timer(0.3, reader.close).start()
    files.write_text(path, "new")
    assert path.read_text() == "new"


def test_a_reader_that_stays_is_named_as_the_cause(held, monkeypatch):
    path, _ = held
    monkeypatch.setattr(files, "_IN_USE_SECONDS", 0.1)
    with pytest.raises(files.WriteError, match="Close any program that has it open"):
        files.write_text(path, "new")
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("first_shares", [False, True])
@pytest.mark.parametrize("second_shares", [False, True])
def test_only_readers_share_a_lock(tmp_path, first_shares, second_shares):
    with (tmp_path / "lock").open("a+b") as second:
        with (tmp_path / "lock").open("a+b") as first:
            files.lock_open_file(first, first_shares)
            both_read = first_shares and second_shares
            with nullcontext() if both_read else pytest.raises(BlockingIOError):
                files.lock_open_file(second, second_shares)
        files.lock_open_file(second, second_shares)


def test_a_rank_does_not_read_its_standard_input_and_ends_with_its_pipe(tmp_path):
    """On Windows, importing numpy hangs while another thread reads a standard input's pipe."""
    waits = "import os; print(os.read(0, 1), flush=True); __import__('time').sleep(60)"
    (tmp_path / "request").write_text(f"cbuiltins\nexec\n(V{waits}\ntR.", newline="\n")
    command = [sys.executable, "-m", "splatkit.training.sharded.worker", tmp_path, "1", "2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rank:
        (limit := threading.Timer(30, rank.kill)).start()
        assert rank.stdout.readline().strip() == b"b''"
        rank.stdin.close()
        assert rank.wait() == 0
        limit.cancel()


def test_ranks_train_for_a_user_with_an_accent(tiny_scene, tmp_path, monkeypatch):
    (home := tmp_path / "José").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    model = splatkit.train(tiny_scene, out=home / "run", steps=8, ranks=2, device="cpu")
    assert len(model) > 100 and not list(home.glob("splatkit-*"))


def test_libraries_reach_a_folder_whose_name_the_code_page_lacks(tmp_path):
    (folder := tmp_path / "José 庭").mkdir()
    store = file_store(folder)
    store.set("word", "hello")
    assert (folder / "store").exists() and files.narrow_path(folder).samefile(folder)
    assert sys.platform != "win32" or str(files.narrow_path(folder)).isascii()


def test_the_ranks_of_a_launcher_meet():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ThreadPoolExecutor(2) as pool:
        jobs = [Job(rank, 2, rank, "127.0.0.1", port) for rank in range(2)]
        first, second = pool.map(meet, jobs, [30, 30])
    first.set("word", "hello")
    assert second.get("word") == b"hello"


def test_names_that_a_consoles_code_page_lacks_are_escaped(tmp_path):
    command = [sys.executable, "-m", "splatkit", "info", tmp_path / "庭.ply"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(command, env=environment, capture_output=True)
    assert done.returncode == 2 and rb"\u5ead.ply" in done.stderr


# As LLVM's OpenMP does, it ends a process that has started another copy of it.
RUNTIME = """
#include <stdlib.h>
__attribute__((constructor)) static void start(void) {
  if (getenv("RUNTIME_STARTED")) exit(15);
  setenv("RUNTIME_STARTED", "", 1);
}
int threads(void) { return 7; }
"""
LOADS = "import ctypes; threads = ctypes.CDLL(__path__[0] + '/core.so').count()"


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="builds libraries")
def test_a_package_with_an_openmp_of_its_own_takes_torchs(tmp_path):
    def build(source, path, *options):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path, *options]
        subprocess.run(command, input=source, text=True, check=True)

    for package, libraries in (("torch", "lib"), ("solver", ".dylibs")):
        (folder := tmp_path / package / libraries).mkdir(parents=True)
        (folder.parent / "__init__.py").write_text(LOADS)
        # By a path from the library that needs it, as in a Mac's wheel.
        build(RUNTIME, folder / "libomp.dylib", f"-Wl,-soname,$ORIGIN/{libraries}/libomp.dylib")
        user = "int threads(void); int count(void) { return threads(); }"
        build(user, folder.parent / "core.so", f"-L{folder}", "-l:libomp.dylib")

    def status(code):
        return subprocess.call([sys.executable, "-B", "-c", f"import torch; {code}"], cwd=tmp_path)

    shares = "from splatkit.core.openmp import *; exit(import_with_one_openmp('solver').threads)"
    assert status(shares) == 7
    assert status("import solver") == 15


def test_our_kernels_bring_no_openmp():
    from splatkit.kernels.cpu import CpuBackend

    binary = Path(CpuBackend()._module.__file__).read_bytes()
    assert b"TileLists" in binary
    assert not [name for name in (b"GOMP_", b"__kmpc_", b"vcomp") if name in binary]
