"""A pretend `cuda:0` in host memory, which holds the Python code to CUDA's rules.

A tensor is on it if its storage is marked. Such a tensor says that it is on `cuda:0`, moves by
copying, and is served by the host's kernels. A backward pass runs on one shared thread, as a GPU's
do. What CUDA would refuse is carried out and noted, so one run lists every fault, those of other
threads and those under an `except` too. Timing and a GPU's rounding are not modelled.
"""

import functools
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from splatkit.kernels.arguments import Arguments
from splatkit.kernels.backend import substitute_backend
from splatkit.kernels.cpu import CpuBackend
from splatkit.kernels.cuda.backend import CudaBackend
from tests import pretend_streams as streams
from tests.emulator import EmulatedDriver
from tests.pretend_streams import note

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
_MEMORY = 2**33
_MAY_MIX = {"copy_", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type"}
_NEED_THE_HOST = {"numpy", "__array__", "apply_", "histogram", "histogramdd"}
_NEED_FLOATS = {"matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "dot", "addmm", "einsum"}
# Element-wise operations take a host tensor of no dimensions as a number. These do not.
_TAKE_NO_NUMBER = {"stack", "equal", "clamp", "clip", "clamp_min", "clamp_max", "searchsorted"}
_TAKE_ONLY_NUMBERS = {"arange", "linspace", "full", "zeros", "ones", "empty", "rand", "randint"}
_ANSWERS = {Tensor.device: GPU, Tensor.is_cuda: True, Tensor.is_cpu: False}
_Generator = torch.Generator
_WAIT_FOR_THE_GPU = {"item", "tolist", "nonzero", "equal", "__bool__", "__int__", "__float__"}
_pinned = set()


@contextmanager
def pretend_gpu(kernels="cpu"):
    """Fails on leaving if a rule was broken.

    The kernels are those of the `cpu`, CUDA's `emulated`, or whatever the CUDA `driver` runs.
    """
    streams.faults.clear()
    _pinned.clear()
    with ExitStack() as stack:

        def patch(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value, create=True))

        if kernels != "driver":
            backend = _Kernels(CpuBackend()) if kernels == "cpu" else CudaBackend(_Driver(), GPU)
            stack.enter_context(substitute_backend("cuda", backend))
        _patch_runtime(patch)
        _patch_threads(patch)
        _patch_autograd(patch, stack.enter_context(ThreadPoolExecutor(1, "backward")))
        with _Rules():
            yield GPU
        streams.synchronize()
        if _pinned:
            gc.collect()
        if _pinned:
            note("host memory that stays pinned")
    assert not streams.faults, "A GPU would refuse:\n" + "\n".join(dict.fromkeys(streams.faults))


def _storage(tensor):
    with DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return tensor.untyped_storage()


def _on_gpu(tensor):
    return hasattr(_storage(tensor), "on_gpu")


def _placed(tensor, on_gpu):
    """Only for a new tensor, or one that is there already."""
    if on_gpu and tensor is not None:
        _mark(tensor, "on_gpu")
    return tensor


def _mark(tensor, kind):
    storage = _storage(tensor)
    if not hasattr(storage, kind) or getattr(storage, kind).size != storage.nbytes():
        setattr(storage, kind, streams.Allocation(storage.data_ptr(), storage.nbytes()))
    return tensor


def _queue_work_on(tensors):
    streams.current_stream().work([_storage(each).on_gpu for each in tensors if _on_gpu(each)])


def _queue_copy(source, target, non_blocking):
    """A copy from or to pinned memory may happen at any time until the host has waited for it."""
    _queue_work_on([source, target])
    if _on_gpu(source) == _on_gpu(target):
        return
    on_host, stream = target if _on_gpu(source) else source, streams.current_stream()
    if not non_blocking:
        stream.synchronize()
    elif hasattr(_storage(on_host), "pinned"):
        pinned = on_host.detach().numpy()
        copied = pinned.copy()
        if on_host is target:
            pinned.reshape(-1).view("uint8").fill(255)
            stream.then(lambda: pinned.__setitem__(..., copied))
        else:
            fault = "pinned memory that changed while a copy from it was queued"
            stream.then(lambda: pinned.tobytes() == copied.tobytes() or note(fault))


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, to_gpu):
        ctx.to_gpu = to_gpu
        return _placed(tensor.clone(), to_gpu)

    @staticmethod
    def backward(ctx, gradient):
        return _moved(gradient, not ctx.to_gpu), None


def _moved(tensor, to_gpu, non_blocking=False):
    if _on_gpu(tensor) == to_gpu:
        return tensor
    with DisableTorchFunction():
        moved = _Move.apply(tensor, to_gpu)
        if non_blocking and not to_gpu:
            _mark(moved, "pinned")
        _queue_copy(tensor, moved, non_blocking)
    return moved


def _to(tensor, *args, copy=False, **options):
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **options)
    like = next(_tensors(args), None)
    if device is not None and device.type == "meta":
        return tensor.to(*args, **options)
    to_gpu = _on_gpu(tensor if like is None else like) or (device or CPU).type == "cuda"
    if like is None and device == CPU:
        to_gpu = False
    converted = tensor.to(dtype or tensor.dtype, copy=copy)
    return _moved(_placed(converted, _on_gpu(tensor)), to_gpu, non_blocking)


class _Rules(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__":
            attribute, value = function.__self__, function(*args)
            if attribute in _ANSWERS and _on_gpu(args[0]):
                return _ANSWERS[attribute]
            return _placed(value, _on_gpu(args[0])) if isinstance(value, Tensor) else value
        if name in ("to", "type_as"):
            return _to(*args, **kwargs)
        if name in ("cpu", "cuda"):
            return _moved(args[0], name == "cuda")
        if name == "pin_memory":
            return _mark(args[0].clone(), "pinned")
        if name == "is_pinned":
            return hasattr(_storage(args[0]), "pinned")
        if kwargs.pop("pin_memory", False):
            return _mark(function(*args, **kwargs), "pinned")
        if name in ("backward", "_parse_to") or function is torch.autograd.grad:
            return function(*args, **kwargs)
        if name == "register_hook":
            hook, on_gpu = args[1], _on_gpu(args[0])
            return function(args[0], lambda gradient: _ruled(hook, _placed(gradient, on_gpu)))

        given = list(_tensors([*args, *kwargs.values()]))
        on_host = [tensor for tensor in given if not _on_gpu(tensor)]
        to_gpu = len(on_host) < len(given)
        if name in ("tensor", "as_tensor", "new_tensor") or name.endswith("_like"):
            to_gpu = isinstance(args[0], Tensor) and _on_gpu(args[0])
        elif name in _TAKE_ONLY_NUMBERS:
            to_gpu = "out" in kwargs and _on_gpu(kwargs["out"])
        elif to_gpu:
            _check(name, function, args, given, on_host)
        if name in ("__getitem__", *_MAY_MIX) and isinstance(args[0], Tensor):
            to_gpu = _on_gpu(args[0])
        if kwargs.get("device") is not None:
            to_gpu = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = CPU if to_gpu else kwargs["device"]
        generator = kwargs.get("generator")
        if generator is not None and (generator.device.type == "cuda") != to_gpu:
            note(f"{name} with a generator of another device")

        result = function(*args, **kwargs)
        if name == "as_tensor" and result is args[0]:
            return _moved(result, to_gpu)
        if name == "as_tensor" and to_gpu:
            result = result.clone()
        if to_gpu and name in ("empty", "empty_like", "new_empty"):
            result.untyped_storage().fill_(255)  # NaN or -1, where the host often gives zeros
        for tensor in _tensors([result] if to_gpu else []):
            if not any(_storage(tensor) is _storage(other) for other in on_host):
                _placed(tensor, True)
        _note_work(name, args, kwargs, given, list(_tensors([result])))
        return result


def _is_in_place(name):
    return name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))


def _note_work(name, args, kwargs, given, results):
    """Views and questions of shape give a stream no work."""
    if not any(map(_on_gpu, given + results)):
        return
    if name == "copy_":
        _queue_copy(args[1], args[0], any(args[2:]) or kwargs.get("non_blocking"))
        return
    is_new = any(all(_storage(made) is not _storage(old) for old in given) for made in results)
    if is_new or _is_in_place(name) or name in ("__setitem__", *_WAIT_FOR_THE_GPU):
        _queue_work_on(given + results)
    if name in _WAIT_FOR_THE_GPU:
        streams.current_stream().synchronize()


def _check(name, function, args, given, on_host):
    """Of a call with at least one tensor on the GPU."""
    if name in _NEED_THE_HOST:
        note(f"{name} of a tensor on the GPU")
    if name in _NEED_FLOATS and not given[0].is_floating_point():
        note(f"{name} of integers")
    if not on_host or name in _MAY_MIX or getattr(function, "__self__", None) is Tensor.data:
        return
    if name in ("__getitem__", "__setitem__"):
        lists = [index for index in _tensors(args[1:2]) if index.ndim]
        values = [value for value in _tensors(args[2:]) if value.ndim]
        if not _on_gpu(args[0]) and any(map(_on_gpu, lists)):
            note("a host tensor with indices on the GPU")
        elif lists and any(_on_gpu(value) != _on_gpu(args[0]) for value in values):
            note("an indexed assignment from another device")
        return
    if (
        any(tensor.ndim for tensor in on_host)
        or name.rstrip("_") in _TAKE_NO_NUMBER
        or (_is_in_place(name) and not _on_gpu(given[0]))
    ):
        note(f"{name} of tensors on both devices")


def _ruled(function, *args, **options):
    with nullcontext() if torch._C._is_torch_function_mode_enabled() else _Rules():
        return function(*args, **options)


def _patch_threads(patch):
    start = threading.Thread.start

    def start_ruled(thread):
        thread.run = functools.partial(_ruled, thread.run)
        start(thread)

    patch(threading.Thread, "start", start_ruled)


def _patch_autograd(patch, backward_thread):
    """The engine makes its tensors unseen, so they are marked where they reach Python."""
    engine, apply = torch.autograd._engine_run_backward, torch.autograd.Function.apply.__func__
    backward = BackwardCFunction.apply

    def places(values):
        return [_on_gpu(value) if isinstance(value, Tensor) else None for value in values]

    def listed(result):
        return result if isinstance(result, tuple) else (result,)

    def run_engine(outputs, gradients, *args, **options):
        pairs = zip(places(outputs), places(gradients), gradients, strict=True)
        if any(given not in (None, own) and gradient.ndim for own, given, gradient in pairs):
            note("a backward pass from a gradient on another device")
        run = functools.partial(engine, outputs, gradients, *args, **options)
        is_nested = threading.current_thread().name.startswith("backward")
        if any(places(outputs)) and torch._C._is_multithreading_enabled() and not is_nested:
            found = backward_thread.submit(run).result(timeout=30)
        else:
            found = run()
        for gradient, on_gpu in zip(found or (), places(args[2]), strict=False):
            _placed(gradient, on_gpu)
        return found

    def run_forward(cls, *args, **options):
        result = apply(cls, *args, **options)
        for output in _tensors([result]):
            if isinstance(output.grad_fn, cls._backward_cls):
                output.grad_fn.places = places(args), places(listed(result))
        return result

    def run_backward(ctx, *gradients):
        inputs, outputs = ctx.places
        result = _ruled(backward, ctx, *map(_placed, gradients, outputs))
        for given, own in zip(places(listed(result)), inputs, strict=False):
            if None not in (given, own) and given != own:
                note(f"{type(ctx).__name__} returns a gradient on another device")
        return result

    patch(torch.autograd, "_engine_run_backward", run_engine)
    patch(torch.autograd.Function, "apply", classmethod(run_forward))
    patch(BackwardCFunction, "apply", run_backward)


class _PlacedGenerator(_Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    @property
    def device(self):
        return self._device


def _pin(address, size, flags):
    _pinned.add(address)
    return 0


def _unpin(address):
    _pinned.remove(address)
    return 0


def _patch_runtime(patch):
    answers = {
        "is_available": True,
        "device_count": 1,
        "is_current_stream_capturing": False,
        "current_device": 0,
        "set_device": None,
        "_sleep": None,
        "get_device_name": "a pretend GPU",
        "get_device_properties": SimpleNamespace(uuid="pretend"),
        "mem_get_info": (_MEMORY, _MEMORY),
        "memory_allocated": 0,
        "memory_reserved": 0,
        "max_memory_allocated": 0,
        "get_device_capability": (9, 0),
        "device": nullcontext(),
        "cudart": SimpleNamespace(cudaHostRegister=_pin, cudaHostUnregister=_unpin),
    }
    for name, answer in answers.items():
        patch(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    for name in ("Stream", "Event", "stream", "current_stream", "synchronize"):
        patch(torch.cuda, name, getattr(streams, name))
    patch(torch._C, "_cuda_getCurrentRawStream", lambda _: streams.current_stream().cuda_stream)
    patch(Tensor, "record_stream", lambda tensor, user: _storage(tensor).on_gpu.recorded.add(user))
    patch(torch, "Generator", _PlacedGenerator)
    reduce = Tensor.__reduce_ex__

    def pickled(tensor, protocol):
        if _on_gpu(tensor):
            note("a pickled tensor, which would arrive on the sender's GPU")
        return reduce(tensor, protocol)

    patch(Tensor, "__reduce_ex__", pickled)


class _Kernels:
    """A CPU back end, or its blender, that takes only tensors on the GPU."""

    def __init__(self, served):
        self._served = served

    def blender(self):
        return _Kernels(self._served.blender())

    def __getattr__(self, name):
        found = getattr(self._served, name)

        def call(*args, **options):
            for struct in (each for each in args if isinstance(each, Arguments)):
                if not all(_on_gpu(tensor) or not tensor.numel() for tensor in struct.tensors()):
                    note(f"{struct.struct_name} points to the host")
                _queue_work_on(struct.tensors())
            with DisableTorchFunction():
                return found(*args, **options)

        return call if callable(found) else found


class _Driver(EmulatedDriver):
    device = GPU

    def _reaches(self, tensor):
        return _on_gpu(tensor)
