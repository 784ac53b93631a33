import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from splatkit.core.errors import InputError
from splatkit.kernels.cuda import cache, catalogue, compiler, sources
from splatkit.kernels.cuda.compiler import CompileError, compile_kernel
from splatkit.kernels.cuda.driver import Kernel

pytest.importorskip("cuda.bindings")

HERE = Path(__file__).parent
SCALE = Kernel("scale.cu", "scale", (("FACTOR", 3),))


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLATKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A `cuda/` of its own, whose kernel reaches a header through another."""
    folder = tmp_path / "kernels é 核"
    (folder / "math").mkdir(parents=True)
    (folder / "scale.cu").write_text(
        '\ufeff#include "math/outer.h"\r\n#if 0\n#include "absent.h"\n#endif\n'
        'extern "C" __global__ void scale(float* x) { *x = FACTOR / *x + OFFSET; }  // ±\n',
        encoding="utf-8",
    )
    (folder / "math/outer.h").write_text('#pragma once\n  #  include "math/inner.h"\n')
    (folder / "math/inner.h").write_text(
        '#pragma once\n#include "math/outer.h"\n#define OFFSET 1\n'
    )
    monkeypatch.setattr(sources, "resource_folder", lambda _: folder)
    return folder


@pytest.fixture
def compilations(monkeypatch):
    calls, real = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *given: calls.append(given) or real(*given))
    return calls


def test_registers_and_shared_memory_are_reported():
    module = compile_kernel(catalogue.MEASURE_LOSS, 90)
    assert module.image.startswith(b"\x7fELF")
    assert module.registers > 0 and 0 < module.shared_bytes <= 48 << 10


def test_the_inline_ptx_assembles():
    probes = Kernel(str(HERE.parents[1] / "emulator/probes.cu"), "cooperate", (("FAULT", 0),))
    assert compile_kernel(probes, 75).registers > 0


def test_spills_are_reported_per_kernel(folder):
    body = """(float* x) {
      float held[100];
      _Pragma("unroll") for (int i = 0; i < 100; ++i) held[i] = ((volatile float*)x)[i];
      _Pragma("unroll") for (int i = 0; i < 100; ++i) ((volatile float*)x)[i] = held[99 - i];
    }"""
    (folder / "spill.cu").write_text(
        f'extern "C" __global__ void __launch_bounds__(1024) tight{body}\n'
        f'extern "C" __global__ void __launch_bounds__(32) roomy{body}\n'
    )
    tight, roomy = (compile_kernel(Kernel("spill.cu", name), 90) for name in ("tight", "roomy"))
    assert tight.spill_bytes > 0 == roomy.spill_bytes
    assert tight.registers <= 64 < roomy.registers


def test_a_stack_is_reported_where_nothing_spills(folder):
    body = "(int* x) {{ int held[50] = {{}}; ++held[{}]; *x = held[x[1] % 50 * {}]; }}"
    (folder / "stack.cu").write_text(
        f'extern "C" __global__ void indexed{body.format("*x", 1)}\n'
        f'extern "C" __global__ void fixed{body.format(0, 0)}\n'
    )
    indexed, fixed = (compile_kernel(Kernel("stack.cu", name), 90) for name in ("indexed", "fixed"))
    assert (indexed.stack_bytes, indexed.spill_bytes, fixed.stack_bytes) == (200, 0, 0)


def test_a_newer_gpu_gets_ptx_with_exact_division_and_flush_to_zero(folder):
    image = compile_kernel(SCALE, 990).image
    assert image.endswith(b"\0")
    assert b"div.rn.ftz.f32" in image
    newest = max(compiler._call("nvrtcGetSupportedArchs"))
    assert f".target sm_{newest}".encode() in image
    assert compiler.compilation_target(76) == "compute_75"


def test_what_the_cache_tells_apart(folder, compilations, monkeypatch):
    first = compile_kernel(SCALE, 90)
    (folder / "unrelated.h").write_text("")
    assert compile_kernel(SCALE, 90) == first
    assert len(compilations) == 1
    assert compile_kernel(SCALE, 80).image != first.image
    assert compile_kernel(Kernel("scale.cu", "scale", (("FACTOR", -4),)), 90).image != first.image
    (folder / "math/inner.h").write_text("#define OFFSET 2\n")
    assert compile_kernel(SCALE, 90).image != first.image
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (12, 0))
    compile_kernel(SCALE, 90)
    assert len(compilations) == 5


def test_a_damaged_entry_is_replaced(folder, cache_folder, compilations):
    good = compile_kernel(SCALE, 90)
    (entry,) = cache_folder.rglob("*.bin")
    whole = entry.read_bytes()
    damaged = [b"", whole[:20], whole[:-1], whole[:-1] + b"?", bytes(len(whole)), whole + b"\0"]
    for content in damaged:
        entry.write_bytes(content)
        assert compile_kernel(SCALE, 90).image == compile_kernel(SCALE, 90).image == good.image
    assert len(compilations) == 1 + len(damaged)


def test_an_unwritable_cache_warns_once(folder, cache_folder, caplog):
    cache_folder.write_text("a file where the folder should be")
    assert compile_kernel(SCALE, 90).image == compile_kernel(SCALE, 90).image
    assert caplog.text.count("SPLATKIT_CACHE") == 1


def test_an_entry_of_version_1_is_read(cache_folder):
    (cache_folder / "kernels").mkdir(parents=True)
    shutil.copy(HERE / "cache_entry_v1.bin", cache_folder / "kernels/key.bin")
    assert cache.read_entry("key") == (b"\x7fELF\0image", "log")


@pytest.mark.parametrize(
    ("platform", "variable", "default"),
    [
        ("linux", "XDG_CACHE_HOME", ".cache"),
        ("win32", "LOCALAPPDATA", "AppData/Local"),
        ("darwin", None, "Library/Caches"),
    ],
)
def test_the_default_cache_folder(monkeypatch, platform, variable, default):
    for name in ("SPLATKIT_CACHE", "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, "")
    monkeypatch.setattr(sys, "platform", platform)
    assert cache.cache_folder() == Path.home() / default / "splatkit"
    if variable:
        monkeypatch.setenv(variable, "elsewhere")
        assert cache.cache_folder() == Path("elsewhere/splatkit")


def test_processes_that_start_at_once(cache_folder, compilations):
    script = """
from splatkit.kernels.cuda import compiler, driver
print(flush=True)
input()
for _ in range(50):
    print(compiler.compile_kernel(driver.Kernel("adam.cu", "adam"), 90).registers)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [sys.executable, "-c", script]
    processes = [
        subprocess.Popen(command, cwd=HERE.parents[2], text=True, **pipes) for _ in range(3)
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    outputs = {process.communicate()[0] for process in processes}
    assert outputs == {f"{compile_kernel(catalogue.ADAM, 90).registers}\n" * 50}
    assert compilations == []
    assert len(list((cache_folder / "kernels").iterdir())) == 1


def test_errors_name_the_place(folder, cache_folder):
    with pytest.raises(CompileError, match=r'scale\.cu\(5\): error: identifier "FACTOR"'):
        compile_kernel(Kernel("scale.cu", "scale"), 90)
    assert not cache_folder.exists()
    for architecture in (90, 990):
        with pytest.raises(CompileError, match=r"no extern .C. kernel cale"):
            compile_kernel(Kernel("scale.cu", "cale", SCALE.defines), architecture)


def test_an_old_gpu():
    with pytest.raises(InputError, match=r"capability 7\.0.*--device cpu"):
        compile_kernel(SCALE, 70)


@pytest.mark.parametrize(("cuda", "package"), [("12.8", "nvrtc-cu12"), ("13.0", "nvrtc==13")])
@pytest.mark.parametrize("missing", ["bindings", "library"])
def test_missing_nvrtc(monkeypatch, missing, cuda, package):
    def fail():
        raise RuntimeError("no libnvrtc")

    if missing == "bindings":
        monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    else:
        monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", fail)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    compiler._nvrtc.cache_clear()
    with pytest.raises(InputError, match=f"pip install.*{package}"):
        compile_kernel(SCALE, 90)
