"""The three modules. Each has one flat parameter, `params`: the network's, then the encoding's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from splatkit.core.errors import InputError
from splatkit.fields import network
from splatkit.fields.field import NeuralField
from splatkit.fields.specs import COLUMN_STEP, MOST_COLUMNS
from splatkit.kernels.backend import choose_device
from splatkit.tcnn.config import network_spec
from splatkit.tcnn.encodings import GridPart, parts_of, widths

Config = Mapping[str, Any]


class _Module(torch.nn.Module):
    """It starts on the GPU where there is one, and moves as any module does."""

    def __init__(self, n_input_dims: int, encoding_config: Config, seed: int) -> None:
        super().__init__()
        n_input_dims, seed = _count("n_input_dims", n_input_dims), int(seed)
        self.n_input_dims, self.encoding_config, self.seed = n_input_dims, encoding_config, seed
        self.dtype = torch.float32
        self._parts = parts_of(encoding_config, n_input_dims)

    def _start(self, generator: torch.Generator, *before: Tensor) -> None:
        pieces = [*before, *(part.initial(generator) for part in self._parts)]
        self._sizes = [len(piece) for piece in pieces]
        self.params = torch.nn.Parameter(torch.cat(pieces).to(choose_device()))

    def _checked(self, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """The inputs beside the parameters, and those in their pieces."""
        if x.ndim != 2 or x.shape[1] != self.n_input_dims:
            raise InputError("x", f"has shape {tuple(x.shape)}", f"Pass [N, {self.n_input_dims}]")
        pieces = self.params.split(self._sizes) if len(self._sizes) > 1 else [self.params]
        return x.to(self.params.device, torch.float32), pieces

    def _encoded(self, x: Tensor, pieces: Sequence[Tensor], step: int) -> Tensor:
        each = zip(self._parts, pieces, widths(self._parts, step), strict=True)
        encoded = [part(x[:, part.inputs], params, width) for part, params, width in each]
        return encoded[0] if len(encoded) == 1 else torch.cat(encoded, 1)


class Encoding(_Module):
    """A grid or another encoding, from [N, n_input_dims] to [N, n_output_dims]."""

    def __init__(
        self,
        n_input_dims: int,
        encoding_config: Config,
        seed: int = 1337,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(n_input_dims, encoding_config, seed)
        if dtype not in (None, torch.float32, torch.float16):
            raise InputError("dtype", f"is {dtype}", "Use torch.float32 or torch.float16")
        self.dtype = dtype or self.dtype
        self.n_output_dims = sum(widths(self._parts, 1))
        self._start(torch.Generator().manual_seed(self.seed))

    def forward(self, x: Tensor) -> Tensor:
        return self._encoded(*self._checked(x), 1).to(self.dtype)


class NetworkWithInputEncoding(_Module):
    """A single grid and the network run as one kernel wherever no gradient is wanted."""

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        encoding_config: Config,
        network_config: Config,
        seed: int = 1337,
    ) -> None:
        super().__init__(n_input_dims, encoding_config, seed)
        self.n_output_dims = _count("n_output_dims", n_output_dims)
        self.network_config, columns = network_config, sum(widths(self._parts, 1))
        if max(columns, self.n_output_dims) > MOST_COLUMNS:
            cause = f"would have {columns} inputs, once encoded, and {self.n_output_dims} outputs"
            raise InputError("The network", cause, f"Give it at most {MOST_COLUMNS} of each")
        self._spec = network_spec(network_config, columns, self.n_output_dims)
        generator = torch.Generator().manual_seed(self.seed)
        self._start(generator, network.initial_weights(self._spec, generator))

    def forward(self, x: Tensor) -> Tensor:
        x, (weights, *pieces) = self._checked(x)
        layers, first = network.Network(self._spec, weights), self._parts[0]
        if len(pieces) == 1 and isinstance(first, GridPart):
            return NeuralField(first.grid(pieces[0]), layers)(x[:, first.inputs])
        return layers(self._encoded(x, pieces, COLUMN_STEP))


class Network(NetworkWithInputEncoding):
    """A fused MLP without biases, from [N, n_input_dims] to [N, n_output_dims]."""

    def __init__(
        self, n_input_dims: int, n_output_dims: int, network_config: Config, seed: int = 1337
    ) -> None:
        super().__init__(n_input_dims, n_output_dims, {"otype": "Identity"}, network_config, seed)


def _count(name: str, value: int) -> int:
    if not (isinstance(value, Integral) and value > 0):
        raise InputError(name, f"is {value!r}", "Pass an integer above 0")
    return int(value)


def free_temporary_memory() -> None:
    """All scratch memory is torch's."""
    torch.cuda.empty_cache()
