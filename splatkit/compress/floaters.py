"""Finding floaters: specks and small clumps that touch nothing else."""

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from torch import Tensor

from splatkit.core.gaussians import Gaussians

_NEIGHBOURS = 12
_SPACING_NEIGHBOUR = 3
_SPACINGS_APART = 4.0
_DEVIATIONS_APART = 2.0
_LARGEST_CLUMP, _LARGEST_SHARE = 100, 0.01


def find_floaters(model: Gaussians) -> Tensor:
    """A mask [N]. Distances count against the local spacing, so a sparse background stays.

    Two neighbours are joined if they overlap, or lie as close as is usual around both of them.
    """
    floaters = torch.zeros(len(model), dtype=torch.bool)
    rows = model.means.isfinite().all(1).nonzero()[:, 0].cpu()
    if len(rows) > _NEIGHBOURS:
        means = model.means.detach().cpu()[rows].double().numpy()
        sizes = model.scales.detach().cpu()[rows].amax(1).nan_to_num(0, 0).numpy()
        gaps, others = KDTree(means).query(means, _NEIGHBOURS + 1, workers=torch.get_num_threads())
        gaps, others = np.asarray(gaps), np.asarray(others)
        spacing = gaps[:, _SPACING_NEIGHBOUR]
        usual = gaps <= _SPACINGS_APART * np.minimum(spacing[:, None], spacing[others])
        joined = usual | (gaps <= _DEVIATIONS_APART * (sizes[:, None] + sizes[others]))
        ends = joined.nonzero()[0], others[joined]
        links = coo_array((np.ones(len(ends[0]), bool), ends), shape=(len(rows), len(rows)))
        _, clumps = connected_components(links, directed=False)
        counts = np.bincount(clumps)[clumps]
        # Against the clump that a typical row is in, since a model may be many small things.
        largest = min(_LARGEST_CLUMP, _LARGEST_SHARE * np.median(counts))
        floaters[rows] = torch.from_numpy(counts <= largest)
    return floaters.to(model.device)
