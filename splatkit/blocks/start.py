"""Starting a run of --blocks or --update."""

from collections.abc import Sequence

import torch

from splatkit.blocks.training import Crew, train_blocks
from splatkit.blocks.updating import update_blocks
from splatkit.core.errors import InputError
from splatkit.training.request import Request
from splatkit.training.run import Result
from splatkit.training.team import Team
from splatkit.training.watching import Watcher


def run_blocks(
    request: Request, team: Team, device: torch.device, watchers: Sequence[Watcher]
) -> Result:
    if watchers:
        raise InputError("--viewer", "cannot go with --blocks", "View the model once it is trained")
    return (update_blocks if request.config.update else train_blocks)(request, Crew(team, device))
