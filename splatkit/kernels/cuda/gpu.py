"""The driver of a real GPU: CUDA's driver API, on torch's context and current stream."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from splatkit.core.errors import InputError, log
from splatkit.core.harmonics import MAX_SH_DEGREE
from splatkit.kernels.cuda.compiler import (
    CompiledModule,
    compilation_target,
    compile_kernel,
    nvrtc_version,
)
from splatkit.kernels.cuda.driver import Command, CommandDriver, Kernel, Launch, Zero
from splatkit.kernels.errors import REPORT, CudaError
from splatkit.kernels.loading import counted_as_loading

# CU_STREAM_LEGACY. Torch calls this stream 0, which the bindings can be set to read otherwise.
_LEGACY_STREAM = 1
# The driver takes an array with a pointer to each parameter, and copies them at once.
_Parameters = ctypes.c_char_p * 1
_UPDATE = "Update the NVIDIA driver, or install a PyTorch built for the driver's version of CUDA"
_REBOOT = "The NVIDIA driver is only partly installed or loaded: restart the machine"
_HARDWARE = "The card reports a fault of its own: look at nvidia-smi -q, or use another GPU"
_REMEDIES = {
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": _UPDATE,
    "CUDA_ERROR_NO_BINARY_FOR_GPU": _UPDATE,
    "CUDA_ERROR_INVALID_IMAGE": _UPDATE,
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": _REBOOT,
    "CUDA_ERROR_ECC_UNCORRECTABLE": _HARDWARE,
    "CUDA_ERROR_DEVICE_UNAVAILABLE": "Another process holds this GPU: choose one with --device",
    "CUDA_ERROR_LAUNCH_TIMEOUT": "This GPU drives a display, which limits a kernel's time: use "
    "another GPU, or smaller pictures",
}


class GpuDriver(CommandDriver):
    """Launches on one GPU, from any thread. Keep one per device: its modules are never unloaded."""

    def __init__(self, device: torch.device | str) -> None:
        super().__init__()
        if torch.version.hip or not torch.cuda.is_available():
            remedy = "Install an NVIDIA driver and a CUDA build of PyTorch, or use --device cpu"
            raise InputError("--device cuda", "PyTorch finds no NVIDIA GPU", remedy)
        index: int | None = torch.device(device).index
        self._index = torch.cuda.current_device() if index is None else index
        if self._index >= torch.cuda.device_count():
            remedy = f"Choose one of cuda:0 to cuda:{torch.cuda.device_count() - 1}"
            raise InputError(f"--device {device}", "there is no such GPU", remedy)
        self.device = torch.device("cuda", self._index)
        major, minor = torch.cuda.get_device_capability(self._index)
        self.architecture = 10 * major + minor
        compilation_target(self.architecture)  # refuses an old GPU or a missing NVRTC right away

        from cuda.bindings import driver

        self._api = driver
        self._call("cuInit", 0)
        handle = self._call("cuDeviceGet", self._index)
        self._context = self._call("cuDevicePrimaryCtxRetain", handle)
        self._context_address = int(self._context)
        self._streams: dict[int, Any] = {}
        self._compilers = ThreadPoolExecutor(thread_name_prefix="splatkit-nvrtc")
        self._compiled: dict[Kernel, Future[CompiledModule]] = {}
        self._modules: dict[Kernel, Any] = {}
        self._functions: dict[Kernel, Any] = {}
        self._loading = threading.RLock()

    def describe(self) -> str:
        """All that decides what the kernels compute here, but for their source."""
        card = f"{torch.cuda.get_device_name(self._index)} (sm_{self.architecture})"
        driver = divmod(self._call("cuDriverGetVersion") // 10, 100)
        versions = "driver for CUDA {}.{}, NVRTC {}.{}".format(*driver, *nvrtc_version())
        return f"{card}, {versions}, PyTorch {torch.__version__}"

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Get kernels ready, compiling their files side by side. A launch does so for its own."""
        if not (wanted := [kernel for kernel in kernels if kernel not in self._functions]):
            return
        with self._loading, counted_as_loading(self.device):
            self.compile_ahead(wanted)
            for kernel in wanted:
                self._in_context(self._load, kernel)

    def compile_ahead(self, kernels: Iterable[Kernel]) -> None:
        """Start to compile these kernels' files, without waiting for them."""
        with self._loading:
            for kernel in kernels:
                if (file := _file_of(kernel)) not in self._compiled:
                    job = self._compilers.submit(compile_kernel, kernel, self.architecture)
                    self._compiled[file] = job

    def _load(self, kernel: Kernel) -> None:
        if (file := _file_of(kernel)) not in self._modules:
            image = self._compiled[file].result().image
            self._modules[file] = self._call("cuModuleLoadData", image, about=file.source)
        self._functions[kernel] = self._call(
            "cuModuleGetFunction", self._modules[file], kernel.name.encode(), about=kernel.name
        )

    def _reaches(self, tensor: Tensor) -> bool:
        return tensor.device == self.device or (tensor.is_cpu and tensor.is_pinned())

    def _run(self, command: Command) -> None:
        self._in_context(self._submit, command, self._torch_stream())

    def _bundle(self, commands: Sequence[Command]) -> Callable[[], None]:
        if not commands:
            return lambda: None
        kernels = [command.kernel for command in commands if isinstance(command, Launch)]
        self.load(kernels)
        # Training raises the degree of its harmonics as it goes.
        self.compile_ahead(later for kernel in kernels for later in _higher_degrees(kernel))
        executable = self._in_context(self._instantiate, commands)

        def run_all() -> None:
            self._in_context(self._launch_graph, executable, self._torch_stream())

        # At exit the context may be gone already, and takes its graphs with it.
        weakref.finalize(run_all, self._destroy, executable).atexit = False
        return run_all

    def _instantiate(self, commands: Sequence[Command]) -> Any:
        # Node by node: while a stream is being captured, no other thread may synchronise the GPU.
        graph = self._call("cuGraphCreate", 0)
        try:
            after: list[Any] = []
            for command in commands:
                if isinstance(command, Launch):
                    after = [self._add_kernel(graph, after, command)]
                else:
                    after = [self._add_clearing(graph, after, command)]
            return self._call("cuGraphInstantiate", graph, 0)
        finally:
            self._api.cuGraphDestroy(graph)

    def _add_kernel(self, graph: Any, after: list[Any], launch: Launch) -> Any:
        node, parameters = self._api.CUDA_KERNEL_NODE_PARAMS(), _Parameters(launch.struct)
        node.func, node.kernelParams = self._functions[launch.kernel], ctypes.addressof(parameters)
        node.gridDimX, node.gridDimY, node.gridDimZ = launch.grid
        node.blockDimX, node.blockDimY, node.blockDimZ = launch.block
        name = launch.kernel.name
        return self._call("cuGraphAddKernelNode", graph, after, len(after), node, about=name)

    def _add_clearing(self, graph: Any, after: list[Any], zero: Zero) -> Any:
        node = self._api.CUDA_MEMSET_NODE_PARAMS()
        node.dst, node.value, node.elementSize = zero.tensor.data_ptr(), 0, 1
        node.width, node.height = zero.tensor.nbytes, 1
        return self._call("cuGraphAddMemsetNode", graph, after, len(after), node, self._context)

    def _submit(self, command: Command, stream: Any) -> None:
        if isinstance(command, Zero):
            tensor = command.tensor
            self._call("cuMemsetD8Async", tensor.data_ptr(), 0, tensor.nbytes, stream)
            return
        if (function := self._functions.get(command.kernel)) is None:
            self.load([command.kernel])
            function = self._functions[command.kernel]
        parameters = _Parameters(command.struct)
        # The zeros: no dynamic shared memory, and no extra options.
        (status,) = self._api.cuLaunchKernel(
            function, *command.grid, *command.block, 0, stream, ctypes.addressof(parameters), 0
        )
        if status:
            raise self._error(status, "cuLaunchKernel", command.kernel.name)

    def _launch_graph(self, executable: Any, stream: Any) -> None:
        (status,) = self._api.cuGraphLaunch(executable, stream)
        if status:
            raise self._error(status, "cuGraphLaunch")

    def _destroy(self, executable: Any) -> None:
        # A graph that is still running finishes first. The garbage collector has no use for errors.
        try:
            self._in_context(self._call, "cuGraphExecDestroy", executable)
        except CudaError as error:
            log.debug("A CUDA graph could not be freed: %s", error)

    def _torch_stream(self) -> Any:
        # Triton's launcher asks this way too: torch.cuda.current_stream builds a Stream each time.
        handle = torch._C._cuda_getCurrentRawStream(self._index)
        if handle not in self._streams:
            self._streams[handle] = self._api.CUstream(handle or _LEGACY_STREAM)
        return self._streams[handle]

    def _in_context(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The calling thread may have no context, or another GPU's, and gets it back afterwards."""
        status, current = self._api.cuCtxGetCurrent()
        if not status and int(current) == self._context_address:
            return function(*arguments)
        self._call("cuCtxPushCurrent", self._context)
        try:
            return function(*arguments)
        finally:
            # This fails only after a kernel's fault, which another call reports better.
            self._api.cuCtxPopCurrent()

    def _call(self, name: str, *arguments: Any, about: str = "") -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        if status:
            raise self._error(status, name, about)
        return results[0] if results else None

    def _error(self, status: Any, name: str, about: str = "") -> Exception:
        failure = f"{name}({about}) failed on {self.device} with {status.name}"
        if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
            return torch.OutOfMemoryError(failure)
        remedy = _REMEDIES.get(status.name, f"An earlier kernel may be at fault. {REPORT}")
        return CudaError(f"{failure}. {remedy}. --device cpu trains without the GPU.")


def _file_of(kernel: Kernel) -> Kernel:
    """What the kernels of one compiled module have in common."""
    return Kernel(kernel.source, "", kernel.defines)


def _higher_degrees(kernel: Kernel) -> list[Kernel]:
    defines = dict(kernel.defines)
    return [
        Kernel(kernel.source, kernel.name, tuple((defines | {"SH_DEGREE": degree}).items()))
        for degree in range(defines.get("SH_DEGREE", MAX_SH_DEGREE) + 1, MAX_SH_DEGREE + 1)
    ]
