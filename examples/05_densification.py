"""A densification rule from a paper: Rota Bulò et al., "Revising Densification in Gaussian
Splatting" (2024), but for its score, which here stays the screen-space gradient.

A round adds at most 5% more Gaussians. A clone and its parent together are as opaque as the parent
was. And opacities are never reset: each round lowers them a little, so that idle ones are pruned.

The rule is handed some rows at a time, so it runs as it is with `ranks=2` or `offload=DIR`.

    python examples/05_densification.py runs/demo/scene runs/revised
"""

import sys

import torch

import splatkit
from splatkit.extend import Clock, ScoredDensification, Table


class Revised(ScoredDensification):
    def judge(self, table: Table, clock: Clock) -> tuple[torch.Tensor, torch.Tensor]:
        """Which rows stay, and their scores. Those with the highest scores become two."""
        return self.alive(table), self.mean_gradients(table)

    def target(self, clock: Clock, rows: int) -> int:
        return round(1.05 * rows)

    def divide(
        self, table: Table, clock: Clock, grown: torch.Tensor, further: torch.Tensor
    ) -> None:
        """`grown` marks both copies of each such row, and `further` the second."""
        rows = splatkit.Gaussians.from_columns(table.columns)
        split = grown & (rows.scales.amax(1) > 0.01 * self.setup.scene.extent)
        self.split(table, clock, split)

        opacities = torch.where(grown & ~split, 1 - (1 - rows.opacities).sqrt(), rows.opacities)
        table["opacity_logits"].copy_((opacities - 0.001).logit(1e-6))
        table.reset_state(split | further)


if __name__ == "__main__":
    scene = splatkit.load_scene(sys.argv[1], eval=True)
    model = splatkit.train(scene, out=sys.argv[2], densification=Revised, steps=250)
    scores = splatkit.evaluate(model, scene, lpips=False)
    print(f"{len(model)} Gaussians score {scores.psnr:.2f} dB")
