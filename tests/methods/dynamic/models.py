import dataclasses

import torch

from splatkit.core import clip


def with_masks(model, intervals=11):
    """Each row is in about three of four intervals."""
    bits = torch.randint(256, (2, len(model), 4), generator=torch.Generator().manual_seed(0))
    return dataclasses.replace(
        model,
        extras=model.extras | {clip.MASK: (bits[0] | bits[1]).byte()},
        shared={clip.INTERVALS: torch.tensor([intervals]).int(), clip.SECONDS: torch.tensor([4.0])},
    )
