"""A fully fused network. On a GPU it multiplies halves and sums floats; on a CPU, all is float."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from splatkit.fields import reference
from splatkit.fields.derivatives import Request, Tensors, differentiable
from splatkit.fields.operands import operand, run
from splatkit.fields.specs import NetworkSpec, padded
from splatkit.kernels.arguments import Arguments, constant

_FIRST_FREQUENCY = 30


@dataclass(frozen=True, eq=False)
class Network:
    """`weights` is flat: each matrix of `spec.shapes` in turn."""

    spec: NetworkSpec
    weights: Tensor

    def __call__(
        self, inputs: Tensor, ray_inputs: Tensor | None = None, rays: Tensor | None = None
    ) -> Tensor:
        """Row n's inputs are `inputs[n]` and then `ray_inputs[rays[n]]`, each padded to 16."""
        return differentiable(
            _Run(self.spec, self.struct(), rays), inputs, self.weights, ray_inputs
        )

    def struct(self, with_weights: bool = True) -> Arguments:
        spec, weights = self.spec, operand(self.weights)
        return Arguments(
            "FieldNetwork",
            weights=weights if with_weights else None,
            packed=torch.empty_like(weights),
            inputs=padded(spec.inputs),
            width=spec.width,
            hidden_layers=spec.hidden_layers,
            outputs=padded(spec.outputs),
            activation=constant(f"ACTIVATION_{spec.activation.upper()}"),
            output_activation=constant(f"ACTIVATION_{spec.output_activation.upper()}"),
        )


def initial_weights(spec: NetworkSpec, generator: torch.Generator) -> Tensor:
    """Glorot's uniform draw, or for sines that of Sitzmann et al., "SIREN" (2020)."""
    matrices: list[Tensor] = []
    for outputs, inputs in spec.shapes:
        draw = torch.rand(outputs * inputs, generator=generator, device=generator.device)
        reach = math.sqrt(6 / (outputs + inputs))
        if spec.activation == "sine":
            reach = math.sqrt(6 / inputs) if matrices else _FIRST_FREQUENCY / inputs
        matrices.append((2 * draw - 1) * reach)
    return torch.cat(matrices)


@dataclass(frozen=True)
class _Run:
    """An `Operation` on inputs, weights and the inputs by ray. `network` keeps what is packed."""

    spec: NetworkSpec
    network: Arguments
    rays: Tensor | None

    def forward(self, inputs: Tensor, weights: Tensor, ray_inputs: Tensor | None) -> Tensor:
        outputs = weights.new_empty(len(inputs), self.spec.outputs, dtype=torch.float32)
        run("run_network", self._arguments(inputs, ray_inputs, outputs), weights)
        return outputs

    def backward(
        self, request: Request, inputs: Tensor, weights: Tensor, ray_inputs: Tensor | None
    ) -> Tensors:
        gradient, wanted = operand(request.gradient), request.wanted
        d_inputs = gradient.new_empty(inputs.shape) if wanted[0] else None
        d_weights = gradient.new_zeros(weights.shape) if wanted[1] else None
        by_ray = padded(self.spec.inputs) - inputs.shape[1]
        d_rays = gradient.new_empty(len(inputs), by_ray) if wanted[2] else None
        arguments = Arguments(
            "NetworkBackwardArguments",
            forward=self._arguments(inputs, ray_inputs, None),
            output_gradients=gradient,
            weight_gradients=d_weights,
            input_gradients=d_inputs,
            ray_input_gradients=d_rays,
            directions=operand(request.directions),
            tangents=request.tangents,
        )
        run("run_network_backward", arguments, weights)
        if d_rays is not None:
            assert ray_inputs is not None and self.rays is not None
            d_rays = gradient.new_zeros(ray_inputs.shape).index_add_(0, self.rays, d_rays)
        return d_inputs, d_weights, d_rays

    def twin(self, inputs: Tensor, weights: Tensor, ray_inputs: Tensor | None) -> Tensor:
        joined = inputs if ray_inputs is None else torch.cat([inputs, ray_inputs[self.rays]], 1)
        return reference.run_network(self.spec, weights, joined)

    def _arguments(
        self, inputs: Tensor, ray_inputs: Tensor | None, outputs: Tensor | None
    ) -> Arguments:
        columns = [inputs.shape[1], 0 if ray_inputs is None else ray_inputs.shape[1]]
        if sum(columns) != padded(self.spec.inputs) or columns[0] != padded(columns[0]):
            raise ValueError(f"{self.spec} cannot take inputs of {columns} columns")
        return Arguments(
            "NetworkArguments",
            network=self.network,
            inputs=operand(inputs),
            ray_inputs=operand(ray_inputs),
            rays=self.rays,
            outputs=outputs,
            count=len(inputs),
            input_columns=columns[0],
            output_columns=self.spec.outputs,
        )
