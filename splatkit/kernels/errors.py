"""Failures of a GPU, its driver or its kernels. The command line prints each and exits with 1."""

from splatkit.core.errors import RunFailed

REPORT = "Please send us this message and the output of splatkit doctor"


class DeviceError(RunFailed):
    """Its text is the whole message, with what to do."""


class NoCpuKernels(DeviceError, ImportError):
    """The install went on without them, since a GPU needs none."""


class CudaError(DeviceError):
    """A call of CUDA's driver failed, perhaps for the fault of a kernel queued earlier."""


class CompileError(DeviceError):
    """NVRTC refused a kernel's source."""


class KernelMismatch(DeviceError):
    """A kernel's results on this device are not those of its reference."""
