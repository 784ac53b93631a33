import dataclasses

import torch

from splatkit.core import elastic


def made_elastic(model, shares=(0.4, 0.1, 0.02), seed=0):
    """`model` with a random ranking, and levels that change every value plainly."""
    generator = torch.Generator().manual_seed(seed)
    levels = [0.3 * torch.randn(round(s * len(model)), 13, generator=generator) for s in shares]
    for level in levels:
        level[:, elastic.POSITION] *= 0.2
        level[:, elastic.SCALES] += 0.3
    return dataclasses.replace(
        model,
        extras={elastic.RANK: torch.randperm(len(model), generator=generator).int()},
        shared=elastic.stored_levels(levels, len(model), 1.0),
        method="elastic",
    )
