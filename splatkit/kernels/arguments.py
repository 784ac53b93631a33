"""Kernel arguments. Every kernel takes one struct, declared once in `cuda/arguments/`.

Python reads those headers instead of repeating them, so the two sides cannot drift apart. They
keep to one field per line: a scalar, an array of scalars, a pointer or an earlier struct.
"""

from __future__ import annotations

import ctypes
import functools
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from splatkit.core.resources import resource_folder

_SCALARS: dict[str, tuple[Any, torch.dtype]] = {
    "float": (ctypes.c_float, torch.float32),
    "double": (ctypes.c_double, torch.float64),
    "int": (ctypes.c_int32, torch.int32),
    "unsigned": (ctypes.c_uint32, torch.int32),
    "long long": (ctypes.c_int64, torch.int64),
    "unsigned long long": (ctypes.c_uint64, torch.int64),
    "unsigned char": (ctypes.c_uint8, torch.uint8),
}
_STRUCT = re.compile(r"^struct (\w+) \{(.*?)^\};", re.DOTALL | re.MULTILINE)
_FIELD = re.compile(r"(?:const )?([\w ]+?)(\*?) (\w+)(?:\[(\w+)\])?")
_CONSTANT = re.compile(r"^constexpr int (\w+) = (\d+);", re.MULTILINE)


@dataclass(frozen=True)
class _Field:
    type: str
    is_pointer: bool
    length: str | None


class Arguments:
    """A filled-in struct. It keeps alive the tensors it points to.

    Every field must be given: a pointer as a contiguous tensor of the matching type or None, an
    array as a sequence, a nested struct as `Arguments`. A pointer to a struct takes any tensor
    that is large enough to hold one.
    """

    checked_for: object = None  # the driver that is known to reach all of its tensors

    def __init__(self, struct_name: str, /, **values: Any) -> None:
        fields = _declarations()[struct_name]
        if values.keys() != fields.keys():
            raise TypeError(f"{struct_name}: missing or unknown {values.keys() ^ fields.keys()}")
        self.struct_name = struct_name
        self.values = values
        self.struct = struct_type(struct_name)()
        for name, field in fields.items():
            value = values[name]
            if field.is_pointer:
                value = _address(struct_name, name, field.type, value)
            elif field.length:
                value = tuple(value)
            elif isinstance(value, Arguments):
                value = value.struct
            setattr(self.struct, name, value)

    @property
    def address(self) -> int:
        return ctypes.addressof(self.struct)

    @functools.cached_property
    def is_on_host(self) -> bool:
        return all(tensor.is_cpu for tensor in self.tensors())

    def tensors(self) -> list[Tensor]:
        """Every tensor pointed to, through nested structs too."""
        found = [value for value in self.values.values() if isinstance(value, Tensor)]
        nested = [value for value in self.values.values() if isinstance(value, Arguments)]
        return found + [tensor for struct in nested for tensor in struct.tensors()]

    def to_tensor(self) -> Tensor:
        """The struct's bytes on the host, for structs that kernels read from device memory."""
        return torch.frombuffer(self.struct, dtype=torch.uint8)


@functools.cache
def struct_type(name: str) -> type[ctypes.Structure]:
    members: list[tuple[str, Any]] = []
    for member, field in _declarations()[name].items():
        if field.is_pointer:
            members.append((member, ctypes.c_void_p))
            continue
        kind = _SCALARS[field.type][0] if field.type in _SCALARS else struct_type(field.type)
        if field.length:
            kind *= int(field.length) if field.length.isdigit() else constant(field.length)
        members.append((member, kind))
    return type(name, (ctypes.Structure,), {"_fields_": members})


@functools.cache
def constant(name: str) -> int:
    """The value of a `constexpr int` of the argument headers."""
    return int(dict(_CONSTANT.findall(_headers()))[name])


@functools.cache
def _headers() -> str:
    paths = sorted((resource_folder("cuda") / "arguments").glob("*.h"))
    return re.sub(r"//.*", "", "\n".join(path.read_text(encoding="utf-8") for path in paths))


@functools.cache
def _declarations() -> dict[str, dict[str, _Field]]:
    structs: dict[str, dict[str, _Field]] = {}
    for name, body in _STRUCT.findall(_headers()):
        structs[name] = {}
        for declaration in body.split(";")[:-1]:
            match = _FIELD.fullmatch(" ".join(declaration.split()))
            if match is None:
                raise SyntaxError(f"struct {name}: cannot read {declaration.strip()!r}")
            structs[name][match[3]] = _Field(match[1], bool(match[2]), match[4])
    return structs


def _address(struct: str, name: str, pointee: str, tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    if pointee in _SCALARS:
        fits = tensor.dtype == _SCALARS[pointee][1]
    else:
        fits = tensor.numel() == 0 or tensor.nbytes >= ctypes.sizeof(struct_type(pointee))
    if not fits or not tensor.is_contiguous():
        found = f"{tensor.dtype} {tuple(tensor.shape)} with strides {tensor.stride()}"
        raise TypeError(f"{struct}.{name} needs contiguous {pointee}, not {found}")
    return tensor.data_ptr()
