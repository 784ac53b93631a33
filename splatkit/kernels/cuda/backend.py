"""The CUDA back end: which kernels each operation launches, and on what grid."""

from collections.abc import Callable

import torch

from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.cuda import catalogue
from splatkit.kernels.cuda.blender import CudaBlender
from splatkit.kernels.cuda.driver import Driver
from splatkit.kernels.cuda.families import launchers
from splatkit.kernels.cuda.grids import blocks_for, launch_rows, launch_views, specialised


class CudaBackend:
    def __init__(self, driver: Driver, device: torch.device) -> None:
        self.name = str(device) if device.type == "cuda" else "cuda (emulated)"
        self.driver, self._device = driver, device
        self.tile_height = constant("TILE_SIZE")

    def blender(self) -> CudaBlender:
        return CudaBlender(self.driver, self._device)

    def project(self, arguments: Arguments) -> None:
        struct = arguments.struct
        launch_views(self.driver, catalogue.project(struct.sh_degree), struct, arguments)

    def project_backward(self, arguments: Arguments) -> None:
        forward = arguments.struct.forward
        kernel = catalogue.project_backward(forward.sh_degree)
        kernel = specialised(kernel, forward.views > 1, bool(forward.optics))
        launch_rows(self.driver, kernel, forward.count, arguments)

    def project_tangent(self, arguments: Arguments) -> None:
        forward = arguments.struct.forward
        kernel = catalogue.project_tangent(forward.sh_degree)
        launch_rows(self.driver, kernel, forward.count, arguments)

    def project_curvature(self, arguments: Arguments) -> None:
        forward = arguments.struct.forward
        kernel = catalogue.project_curvature(forward.sh_degree)
        launch_rows(self.driver, kernel, forward.count, arguments)

    def update(self, arguments: Arguments) -> None:
        forward = arguments.struct.forward
        launch_rows(self.driver, catalogue.update(forward.sh_degree), forward.count, arguments)

    def adam(self, arguments: Arguments) -> None:
        launch_rows(self.driver, catalogue.ADAM, arguments.struct.count, arguments)

    def perturb(self, arguments: Arguments) -> None:
        launch_rows(self.driver, catalogue.PERTURB, arguments.struct.count, arguments)

    def find_spans(self, arguments: Arguments) -> None:
        launch_rows(self.driver, catalogue.FIND_SPANS, arguments.struct.count, arguments)

    def run(self, name: str, arguments: Arguments) -> None:
        launchers()[name](self.driver, arguments)

    def photometric_loss(self, arguments: Arguments) -> None:
        struct, threads = arguments.struct, constant("LOSS_THREADS")
        grid = (
            blocks_for(struct.width, constant("LOSS_BLOCK_WIDTH")),
            blocks_for(struct.height, constant("LOSS_BLOCK_HEIGHT")),
            3,
        )
        self.driver.launch(catalogue.MEASURE_LOSS, grid, threads, arguments)
        if struct.gradients:
            self.driver.launch(catalogue.DIFFERENTIATE_LOSS, grid, threads, arguments)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return self.driver.capture(work)
