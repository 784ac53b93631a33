"""A stand-in for NVIDIA's driver library, underneath the real cuda-bindings.

The bindings convert every argument as they would for a GPU. This side receives the C calls, holds
them to the driver API's documented rules, and runs the kernels on the emulator. A process cannot
be rid of it again, so it is installed in a process of its own.
"""

import ctypes
import dataclasses
import itertools
import threading
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_ulonglong, c_void_p

import torch
from cuda.bindings.driver import CUresult

from splatkit.kernels.arguments import Arguments, struct_type
from splatkit.kernels.cuda import compiler, gpu
from splatkit.kernels.cuda.driver import Launch
from tests.emulator import EmulatedDriver
from tests.emulator.build import run_compiler
from tests.emulator.driver import kernel_entry

_STUB = """
extern "C" {
void* (*find_function)(const char*);
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int*) {
  *function = find_function ? find_function(name) : nullptr;
  return 0;
}
}
"""
_OUT = POINTER(c_void_p)


class _KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("sizes", c_uint * 7),
        ("parameters", _OUT),
        *((name, c_void_p) for name in ("extra", "kernel", "context")),
    )


class _MemsetNode(ctypes.Structure):
    _fields_ = (
        *((name, c_size_t) for name in ("address", "pitch")),
        *((name, c_uint) for name in ("value", "element_size")),
        *((name, c_size_t) for name in ("width", "height")),
    )


_SIGNATURES = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [_OUT, c_int],
    "cuCtxGetCurrent": [_OUT],
    "cuCtxPushCurrent": [c_void_p],
    "cuCtxPopCurrent": [_OUT],
    "cuModuleLoadData": [_OUT, c_void_p],
    "cuModuleGetFunction": [_OUT, c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, _OUT, c_void_p],
    "cuMemsetD8Async": [c_ulonglong, c_ubyte, c_size_t, c_void_p],
    "cuGraphCreate": [_OUT, c_uint],
    "cuGraphAddKernelNode": [_OUT, c_void_p, _OUT, c_size_t, POINTER(_KernelNode)],
    "cuGraphAddMemsetNode": [_OUT, c_void_p, _OUT, c_size_t, POINTER(_MemsetNode), c_void_p],
    "cuGraphInstantiateWithFlags": [_OUT, c_void_p, c_ulonglong],
    "cuGraphDestroy": [c_void_p],
    "cuGraphLaunch": [c_void_p, c_void_p],
    "cuGraphExecDestroy": [c_void_p],
}
LEGACY_STREAM = 1
FIRST_CONTEXT = 0x7F00_0000_0000  # handles need all of their 64 bits


class FakeGpu:
    """Subclasses may look at the memory that work points to, in `_bind`."""

    def __init__(self, folder):
        self._compiled = {}
        gpu.compile_kernel = self._compile
        self._emulator = EmulatedDriver()
        self._handles = itertools.count(FIRST_CONTEXT + 0x100, 8)
        self._thread = threading.local()
        self.reset()
        self._callbacks = {
            name.encode(): ctypes.CFUNCTYPE(c_int, *types)(self._guarded(name))
            for name, types in _SIGNATURES.items()
        }
        self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
            lambda name: ctypes.cast(self._callbacks.get(name), c_void_p).value
        )
        source, library = folder / "stub.cpp", folder / "libcuda.so.1"
        source.write_text(_STUB)
        run_compiler(source, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library)
        stub = ctypes.CDLL(str(library))
        c_void_p.in_dll(stub, "find_function").value = ctypes.cast(self._find, c_void_p).value

    def reset(self):
        self.calls = []
        self.violations = []
        self.failures = {}  # the status to return from the next call of a function
        self.streams_used = []
        self.objects = {}  # handle: (kind, context, content)
        self.contexts.clear()

    @property
    def contexts(self):
        """The calling thread's stack of contexts."""
        return vars(self._thread).setdefault("contexts", [])

    def live(self, kind):
        return [content for found, _, content in self.objects.values() if found == kind]

    def make(self, kind, content=None):
        handle = next(self._handles)
        self.objects[handle] = (kind, self.contexts[-1], content)
        return handle

    def _compile(self, kernel, architecture):
        """An image is known by its address when it is loaded."""
        module = compiler.compile_kernel(kernel, architecture)
        self._compiled[ctypes.cast(module.image, c_void_p).value] = kernel, module.image
        return module

    def _bind(self, spans, work):
        """What to queue for `work`, which points to the (address, least size) of `spans`."""
        return work

    def _get(self, kind, handle):
        assert self.objects[handle][:2] == (kind, self.contexts[-1]), "another context's handle"
        return self.objects[handle][2]

    def _free(self, kind, handle):
        self._get(kind, handle)
        del self.objects[handle]

    def _guarded(self, name):
        def call(*arguments):
            self.calls.append(name)
            if name in self.failures:
                return self.failures.pop(name).value
            try:
                status = getattr(self, name)(*arguments)
            except Exception as error:
                self.violations.append(f"{name}: {error!r}")
                status = CUresult.CUDA_ERROR_INVALID_VALUE
            return 0 if status is None else status.value

        return call

    def _torch_stream(self):
        return torch._C._cuda_getCurrentRawStream(self.contexts[-1] - FIRST_CONTEXT)

    def _enqueue(self, stream, work):
        assert self.contexts, "no current context"
        assert stream == (self._torch_stream() or LEGACY_STREAM), "not torch's current stream"
        self.streams_used.append((self.contexts[-1] - FIRST_CONTEXT, stream))
        work()

    def _add_node(self, node, graph, after, count, work):
        nodes = self._get("graph", graph)
        assert after[:count] == list(nodes)[-1:], "nodes that are no chain may run side by side"
        node[0] = next(self._handles)
        nodes[node[0]] = work

    def cuInit(self, flags):
        assert flags == 0

    def cuDriverGetVersion(self, version):
        version[0] = 13000

    def cuDeviceGet(self, device, ordinal):
        assert "cuInit" in self.calls
        device[0] = ordinal

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = FIRST_CONTEXT + device

    def cuCtxGetCurrent(self, context):
        context[0] = self.contexts[-1] if self.contexts else None

    def cuCtxPushCurrent(self, context):
        assert context - FIRST_CONTEXT in (0, 1)
        self.contexts.append(context)

    def cuCtxPopCurrent(self, context):
        context[0] = self.contexts.pop()

    def cuModuleLoadData(self, module, image):
        kernel, whole = self._compiled[image]
        is_cubin = whole.startswith(b"\x7fELF")
        assert is_cubin or ctypes.string_at(image).rstrip().endswith(b"}")
        module[0] = self.make("module", (kernel, "cubin" if is_cubin else "ptx"))

    def cuModuleGetFunction(self, function, module, name):
        kernel = dataclasses.replace(self._get("module", module)[0], name=name.decode())
        struct_name = kernel_entry(kernel).argument_type.decode()
        function[0] = self.make("function", (kernel, struct_name))

    def _kernel_work(self, function, sizes, parameters, extra):
        *sizes, shared_bytes = sizes
        assert (shared_bytes, extra) == (0, None)
        kernel, struct_name = self._get("function", function)
        given = Arguments.__new__(Arguments)
        given.struct_name, given.values, kind = struct_name, {}, struct_type(struct_name)
        given.struct = kind.from_buffer_copy(ctypes.string_at(parameters[0], ctypes.sizeof(kind)))
        launch = Launch(kernel, tuple(sizes[:3]), tuple(sizes[3:]), given, bytes(given.struct))
        spans = [(address, 0) for address in _pointers(given.struct)]
        return self._bind(spans, lambda: self._emulator._run(launch))

    def _memset_work(self, address, value, size):
        return self._bind([(address, size)], lambda: ctypes.memset(address, value, size))

    def cuLaunchKernel(self, function, *arguments):
        *sizes, stream, parameters, extra = arguments
        self._enqueue(stream, self._kernel_work(function, sizes, parameters, extra))

    def cuMemsetD8Async(self, address, value, size, stream):
        self._enqueue(stream, self._memset_work(address, value, size))

    def cuGraphCreate(self, graph, flags):
        assert flags == 0
        graph[0] = self.make("graph", {})

    def cuGraphAddKernelNode(self, node, graph, after, count, given):
        given = given.contents
        assert given.kernel is given.context is None
        work = self._kernel_work(given.function, given.sizes, given.parameters, given.extra)
        self._add_node(node, graph, after, count, work)

    def cuGraphAddMemsetNode(self, node, graph, after, count, given, context):
        given = given.contents
        assert (given.element_size, given.height, context) == (1, 1, self.contexts[-1])
        work = self._memset_work(given.address, given.value, given.width)
        self._add_node(node, graph, after, count, work)

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        assert flags == 0
        executable[0] = self.make("executable", list(self._get("graph", graph).values()))

    def cuGraphDestroy(self, graph):
        self._free("graph", graph)

    def cuGraphLaunch(self, executable, stream):
        recorded = self._get("executable", executable)
        self._enqueue(stream, lambda: [work() for work in recorded])

    def cuGraphExecDestroy(self, executable):
        self._free("executable", executable)


def _pointers(struct):
    for name, kind in struct._fields_:
        if issubclass(kind, ctypes.Structure):
            yield from _pointers(getattr(struct, name))
        elif kind is c_void_p and getattr(struct, name):
            yield getattr(struct, name)
