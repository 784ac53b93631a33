"""Every kernel compiles under NVRTC, and stays inside its buffers."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from splatkit.core.resources import resource_folder
from splatkit.kernels.cuda.catalogue import representative_kernels
from splatkit.kernels.cuda.compiler import compile_kernel
from tests.emulator import run_under_address_sanitizer


def test_the_catalogue_lists_every_kernel():
    definition = re.compile(r"__global__\s+void\s+__launch_bounds__\([^)]*\)\s*(\w+)")
    folder = resource_folder("cuda")
    written = {
        (path.relative_to(folder).as_posix(), name)
        for path in folder.rglob("*.cu")
        for name in definition.findall(path.read_text())
    }
    assert written == {(kernel.source, kernel.name) for kernel in representative_kernels()}


@pytest.mark.parametrize("architecture", [75, 90])
def test_every_kernel_compiles_without_spills(architecture):
    pytest.importorskip("cuda.bindings")
    kernels = representative_kernels()
    with ThreadPoolExecutor(2) as pool:
        modules = list(pool.map(lambda kernel: compile_kernel(kernel, architecture), kernels))
    for kernel, module in zip(kernels, modules, strict=True):
        assert module.registers > 0 and module.spill_bytes == 0, kernel
        assert "warning" not in module.log, module.log


def test_no_kernel_strays_outside_a_tensor():
    cases = "overflow or arbitrary or nothing_to_draw or image_sizes or test_loss or doctor_passes"
    cases += " or one_by_one"
    files = [
        "tests/raster/test_edge_cases.py",
        "tests/raster/test_real_cameras.py",
        "tests/raster/test_twin.py",
        "tests/training/test_adam.py",
    ]
    result = run_under_address_sanitizer(*files, "-k", f"emulated and ({cases})")
    assert " passed" in result.stdout
