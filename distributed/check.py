"""Check that one step over these ranks equals the same step on one. Run it on a new cluster:

    torchrun --standalone --nproc-per-node 4 distributed/check.py MODEL SCENE

Every rank also takes the step alone, so the model must fit on one device.
"""

import os
import sys

import subject
import torch

from splatkit.placements.sharded.cluster import find_job, meet, own_address
from splatkit.training.config import Config
from splatkit.training.sharded.checks import step_errors
from splatkit.training.sharded.placer import ShardPlacer
from splatkit.training.sharded.start import joined

TOLERANCE = 1e-5
# Ranks sum a splat's pixels in another order, and a needle's rotation magnifies the last bit of
# those sums. rounding.py measures that for a model.
TOLERANCES = {"quaternions": 1e-4}


def main() -> int:
    parser = subject.parser(__doc__)
    parser.add_argument("--views", type=int, default=4, help="each is checked alone, then all")
    flags, job = parser.parse_args(), find_job(os.environ)
    if job is None:
        parser.error("start it with torchrun or srun")
    with joined(meet(job), job.rank, job.size, own_address(job)) as ranks:
        device = ShardPlacer(ranks, job.local_rank).device(Config(device=flags.device))
        method, samples = subject.load(flags, flags.views, device)
        table = method.initial_table()
        owners = torch.arange(len(table), device=device) % ranks.size
        batches = [[sample] for sample in samples] + [samples]
        found = [step_errors(ranks, method, table, owners, batch) for batch in batches]
        worst = {name: max(errors[name] for errors in found) for name in found[0]}
        if ranks.rank == 0:
            print(f"{ranks.size} ranks over {ranks.transport}, largest relative errors:")
            print("\n".join(f"  {name:18}{error:.1e}" for name, error in worst.items()))
    return int(not all(error < TOLERANCES.get(name, TOLERANCE) for name, error in worst.items()))


if __name__ == "__main__":
    sys.exit(main())
