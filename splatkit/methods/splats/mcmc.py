"""Densification by relocation, as in Kheradmand et al., "3D Gaussian Splatting as MCMC" (2024)."""

import math

import torch
from torch import Tensor

from splatkit.core.gaussians import STANDARD_COLUMNS
from splatkit.core.table import Census, Table
from splatkit.kernels.arguments import Arguments
from splatkit.kernels.backend import backend_for
from splatkit.kernels.status import Status
from splatkit.methods.context import Clock, Setup
from splatkit.methods.splats.densification import Densification, replicate
from splatkit.raster.structs import gaussian_columns

DEFAULT_BUDGET = 1_000_000
_GROWTH_PER_ROUND = 0.05
_MOST_SHARES = 51
# The step of each paged row's latest noise.
_WALKED_TO = "noise.step"


class McmcDensification(Densification):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.limit = setup.max_gaussians or DEFAULT_BUDGET

    def survey(self, table: Table, clock: Clock) -> Tensor:
        """The count of live rows, and the sum of their opacities."""
        opacities = table["opacity_logits"][self.alive(table)].sigmoid().double()
        return torch.tensor([len(opacities), opacities.sum().item()], dtype=torch.float64)

    def apply(self, table: Table, clock: Clock, census: Census) -> bool:
        living, total_opacity = census.survey.tolist()
        if not living:
            return False
        added, starved = self.allowance(math.ceil(_GROWTH_PER_ROUND * census.rows), census)
        share = self.survey(table, clock)[1].item() / total_opacity
        count = math.floor(share * (added + census.rows - living))

        # Inverse-transform sampling, since torch.multinomial stops at 2^24 rows.
        opacities, alive = table["opacity_logits"].sigmoid(), self.alive(table)
        cumulative = torch.where(alive, opacities, 0).double().cumsum(0)
        generator = self.setup.generator("relocation", clock.step, table.part)
        draws = cumulative.new_empty(count).uniform_(generator=generator)
        parents = torch.searchsorted(cumulative, draws * cumulative[-1:], right=True)
        copies = alive + torch.bincount(parents, minlength=len(table))

        # The copies come first, so that a lack of memory for them leaves the rows as they were.
        sources, _ = replicate(table, copies)
        copies = copies[sources]
        shared = copies > 1
        thinned, shrink = share_opacity(opacities[sources][shared], copies[shared])
        table["opacity_logits"][shared] = thinned.clamp(self.settings.min_opacity, 1 - 1e-6).logit()
        table["log_scales"][shared] += shrink.log()[:, None]
        table.reset_state(shared)
        if _WALKED_TO in table.state:
            table.state[_WALKED_TO][shared] = clock.step
        return starved

    def reserve(self, table: Table) -> None:
        table.row_state(_WALKED_TO, dtype=torch.int32)

    def after_update(self, table: Table, clock: Clock, means_rate: float, status: Status) -> None:
        """The random walk. A row that was paged out for k steps takes one of root k their size."""
        walked_to, columns = table.state.get(_WALKED_TO), [table[n] for n in STANDARD_COLUMNS]
        if walked_to is not None:
            columns[0] = torch.zeros_like(columns[0])
        arguments = Arguments(
            "PerturbArguments",
            gaussians=gaussian_columns(columns),
            status=status.tensor,
            seed=self.setup.random_seed("noise", clock.step, table.part),
            count=len(table),
            strength=self.settings.noise * means_rate / self.setup.scene.extent**2,
        )
        backend_for(table.device).perturb(arguments)
        if walked_to is not None:
            table["means"].addcmul_(
                columns[0].nan_to_num_(), (clock.step - walked_to).sqrt()[:, None]
            )
            walked_to.fill_(clock.step)


def share_opacity(opacities: Tensor, copies: Tensor) -> tuple[Tensor, Tensor]:
    """The opacity of each copy, and the factor on its scales, that keep a Gaussian's look."""
    whole = opacities.double().clamp_max(1 - 1e-7)
    shares = copies.clamp_max(_MOST_SHARES).double()
    each = 1 - (1 - whole) ** (1 / shares)
    # The paper's double sum, with the inner one done: the sum of C(n, k) (-1)^(k-1) o^k / sqrt(k).
    term, total = -torch.ones_like(each), torch.zeros_like(each)
    for k in range(1, int(shares.max()) + 1 if len(shares) else 0):
        term = -term * each * (shares - k + 1) / k
        total += term / math.sqrt(k)
    return each.float(), (whole / total).float()
