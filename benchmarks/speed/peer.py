"""gsplat on the same scenes, with its own strategy and the standard recipe.

It is given our fused loss, so the comparison is not won on a slow SSIM.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import splatkit
from benchmarks.speed.bench import Bench
from splatkit.extend import Setup, SplatMethod, photometric_loss
from splatkit.training.config import Config, read_config
from splatkit.training.schedule import ViewOrder

# gsplat's strategies look for their own names.
_COLUMNS = {
    "means": "means",
    "scales": "log_scales",
    "quats": "quaternions",
    "opacities": "opacity_logits",
    "sh0": "sh0",
    "shN": "sh_rest",
}


class Peer:
    def __init__(self, bench: Bench, name: str, model: splatkit.Gaussians | None = None) -> None:
        import gsplat

        self._gsplat, self._bench, self._scene = gsplat, bench, bench.scene(name)
        self._views = self._scene.split(True)[0]
        self._photos = [view.read().to(bench.device) for view in self._views]
        self._cameras = [self._on_device(view.camera) for view in self._views]
        self._order = ViewOrder(len(self._views), 0)
        self._recipe = read_config("classic", Config()).splats
        setup = Setup(self._scene, self._recipe, bench.device, initial=model)
        table = SplatMethod(setup).initial_table()
        self._values = {key: torch.nn.Parameter(table[name]) for key, name in _COLUMNS.items()}
        rates = {key: getattr(self._recipe.rates, name) for key, name in _COLUMNS.items()}
        rates["means"] *= self._scene.extent
        self._optimizers = {
            key: torch.optim.Adam([self._values[key]], rate, eps=1e-15, fused=True)
            for key, rate in rates.items()
        }

    @torch.no_grad()
    def render_ms(self, cameras: Sequence[splatkit.Camera]) -> float:
        activated, prepared = self._activated(), [self._on_device(c) for c in cameras]
        return self._bench.mean_ms(lambda camera: self._draw(activated, camera, 3), prepared)

    def step_ms(self) -> float:
        return self._bench.mean_ms(
            lambda step: self._step(step, 3), range(self._bench.size(200, 3))
        )

    def train(self) -> dict[str, Any]:
        steps = self._bench.size(30_000, 40)
        strategy = self._gsplat.DefaultStrategy(refine_stop_iter=steps // 2)
        state = strategy.initialize_state(scene_scale=self._scene.extent)
        began = self._bench.now()
        for step in range(steps):
            meta = self._step(step, min(3, step // self._recipe.sh_interval))
            strategy.step_post_backward(self._values, self._optimizers, state, step, meta)
            group = self._optimizers["means"].param_groups[0]
            group["lr"] *= self._recipe.rates.means_decay ** (1 / steps)
        seconds = self._bench.now() - began
        columns = {name: self._values[key].detach() for key, name in _COLUMNS.items()}
        model = splatkit.Gaussians.from_columns(columns, offset=self._scene.offset)
        scores = splatkit.evaluate(model, self._scene, lpips=False)
        counts = {"gaussians": len(model), "steps": steps, "train_seconds": seconds}
        return {"psnr": scores.psnr, "ssim": scores.ssim, **counts}

    def _step(self, step: int, degree: int) -> dict[str, Any]:
        view = self._order.at(step)
        images, _, meta = self._draw(self._activated(), self._cameras[view], degree)
        meta["means2d"].retain_grad()
        photometric_loss(images[0], self._photos[view]).backward()
        for optimizer in self._optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        return meta

    def _activated(self) -> list[Tensor]:
        v = self._values
        colors = torch.cat([v["sh0"][:, None], v["shN"]], 1)
        return [v["means"], v["quats"], v["scales"].exp(), v["opacities"].sigmoid(), colors]

    def _draw(self, activated: list[Tensor], camera: tuple[Any, ...], degree: int) -> Any:
        return self._gsplat.rasterization(*activated, *camera, sh_degree=degree, packed=False)

    def _on_device(self, camera: splatkit.Camera) -> tuple[Any, ...]:
        matrices = (camera.world_to_camera, camera.K)
        return (
            *(m[None].float().to(self._bench.device) for m in matrices),
            camera.width,
            camera.height,
        )
