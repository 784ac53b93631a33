import ctypes

import pytest
import torch

from splatkit.kernels.arguments import Arguments, constant, struct_type


def adam_arguments(**changes):
    tensors = dict.fromkeys(
        ["values", "gradients", "first_moments", "second_moments"], torch.zeros(4)
    )
    settings = Arguments("AdamSettings", beta1=0.5, beta2=0.25, epsilon=0)
    return Arguments(
        "AdamArguments", **tensors | {"count": 2**40, "settings": settings, "rate": 1} | changes
    )


def test_structs_are_laid_out_as_in_c():
    assert ctypes.sizeof(struct_type("AdamArguments")) == 4 * 8 + 8 + 3 * 4 + 4
    assert ctypes.sizeof(struct_type("StepState")) == 4 * (3 + 6 + 6 + constant("MAX_MISSED_STEPS"))
    struct = adam_arguments().struct
    assert (struct.count, struct.settings.beta2) == (2**40, 0.25)


@pytest.mark.parametrize(
    "change", [{"values": torch.zeros(4).double()}, {"values": torch.zeros(8)[::2]}, {"extra": 1}]
)
def test_what_a_kernel_would_misread_is_refused(change):
    with pytest.raises(TypeError, match=next(iter(change))):
        adam_arguments(**change)
