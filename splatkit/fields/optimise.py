"""Adam for the tensors of a field. A value whose gradient is zero stays as it is, moments too."""

from torch import Tensor

from splatkit.fields.operands import run
from splatkit.kernels.arguments import Arguments

# With these, a value's first step is as long as the rate, so no bias needs correcting.
BETAS, EPSILON = (0.9, 0.99), 1e-15


def sparse_adam(values: Tensor, gradients: Tensor, moments: list[Tensor], rate: float) -> None:
    """It clears the gradients."""
    run("sparse_adam", _arguments(values, gradients, moments, rate, values.numel()), values)


def choose_probes(
    logits: Tensor, shares: Tensor, offsets: Tensor, moments: list[Tensor], rate: float
) -> None:
    """Update the logits from `shares.grad`, which is cleared, and then the shares and offsets."""
    assert shares.grad is not None
    adam = _arguments(logits, shares.grad, moments, rate, len(logits))
    arguments = Arguments(
        "ProbeArguments", logits=adam, shares=shares, offsets=offsets, probes=logits.shape[1]
    )
    run("choose_probes", arguments, logits)


def _arguments(
    values: Tensor, gradients: Tensor, moments: list[Tensor], rate: float, count: int
) -> Arguments:
    return Arguments(
        "SparseAdamArguments",
        values=values,
        gradients=gradients,
        first_moments=moments[0],
        second_moments=moments[1],
        count=count,
        settings=Arguments("AdamSettings", beta1=BETAS[0], beta2=BETAS[1], epsilon=EPSILON),
        rate=rate,
    )
