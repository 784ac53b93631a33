"""doctor's checks, which reach every kernel, on each build that this processor runs."""

import pytest
import torch

from splatkit.kernels.backend import substitute_backend
from splatkit.kernels.cpu import CpuBackend, instruction_sets
from splatkit.training.doctor import checks
from splatkit.training.paged.checks import paging_checks

CPU = torch.device("cpu")


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_every_kernel_agrees_with_its_reference(instruction_set):
    with substitute_backend("cpu", CpuBackend(instruction_set)):
        errors = [(check, check.worst()[1]) for check in (*checks(CPU), *paging_checks(CPU))]
    assert len(errors) > 20
    assert not {check.name: error for check, error in errors if not error < check.tolerance}
