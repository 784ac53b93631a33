"""Products with J, the Jacobian of one RGB view by the stored values of the Gaussians.

Like the rasterizer, they come in two stages, so that splats can travel in between. Neither stores
anything per pixel and splat: each product walks the tile lists of the render again.

Lists of columns are in the order of STANDARD_COLUMNS. Results lie in buffers, and last until the
same method is called again with the same buffers.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from splatkit.core.camera import Camera
from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.backend import Blender, backend_for
from splatkit.kernels.status import Status
from splatkit.raster import structs
from splatkit.raster.blend import blend_whole
from splatkit.raster.buffers import Buffers
from splatkit.raster.structs import SPLAT_FLOATS, ProjectionSettings

TANGENT_FLOATS = constant("TANGENT_FLOATS")
CURVATURE_FLOATS = constant("CURVATURE_FLOATS")


class ProjectionJacobian:
    """Projects the columns into `splats` [N, 8] and `colors` [N, 3], and differentiates that."""

    def __init__(
        self,
        columns: Sequence[Tensor],
        camera: Camera,
        settings: ProjectionSettings,
        splats: Tensor,
        colors: Tensor,
    ) -> None:
        self.splats, self.colors = splats, colors
        self._backend = backend_for(splats.device)
        state = structs.camera_state(camera).to(splats.device, non_blocking=True)
        self._forward = structs.project_arguments(columns, camera, state, settings, splats, colors)
        self._backend.project(self._forward)

    @property
    def visible(self) -> Tensor:
        return self.splats[:, constant("SPLAT_OPACITY")] > 0

    def tangents(self, direction: Sequence[Tensor], scratch: Buffers) -> Tensor:
        """[N, TANGENT_FLOATS]: how each visible splat changes along `direction`."""
        tangents = scratch("tangents", len(self.splats), TANGENT_FLOATS)
        arguments = Arguments(
            "ProjectTangentArguments",
            forward=self._forward,
            direction=structs.gaussian_columns(direction),
            tangents=tangents,
        )
        self._backend.project_tangent(arguments)
        return tangents

    def add_gradients(self, d_splats: Tensor, d_colors: Tensor, into: Sequence[Tensor]) -> None:
        arguments = Arguments(
            "ProjectBackwardArguments",
            forward=self._forward,
            splat_gradients=d_splats,
            color_gradients=d_colors,
            gradients=structs.gaussian_columns(into),
            camera_gradients=None,
            accumulate=True,
        )
        self._backend.project_backward(arguments)

    def add_diagonal(self, curvatures: Tensor, into: Sequence[Tensor]) -> None:
        arguments = Arguments(
            "ProjectCurvatureArguments",
            forward=self._forward,
            curvatures=curvatures,
            diagonal=structs.gaussian_columns(into),
        )
        self._backend.project_curvature(arguments)

    def add_blocks(self, curvatures: Tensor, blocks: Tensor, share: float) -> None:
        """Give this view that share in `blocks` [N, BLOCK_FLOATS], each Gaussian's own of JᵀWJ."""
        given = {"curvatures": curvatures, "blocks": blocks, "share": share}
        self._backend.run(
            "add_blocks", Arguments("AddBlocksArguments", forward=self._forward, **given)
        )


class BlendJacobian:
    """Blends splats into `image` [H, W, 3] and `alpha` [H, W], and differentiates that.

    It is valid until `blender` blends anything else.
    """

    def __init__(
        self,
        splats: Tensor,
        colors: Tensor,
        background: Tensor,
        image: Tensor,
        alpha: Tensor,
        blender: Blender,
    ) -> None:
        self.image, self.alpha = image, alpha
        self._blender, self._count = blender, len(splats)
        self._forward = structs.blend_arguments(splats, colors, background, image, alpha)
        blend_whole(blender, self._forward, Status(image.device))

    @staticmethod
    def no_gradients(scratch: Buffers) -> tuple[Tensor, Tensor]:
        """What `gradients` gives where there is no splat."""
        return scratch("splat gradients", 0, SPLAT_FLOATS), scratch("color gradients", 0, 3)

    @staticmethod
    def no_curvatures(scratch: Buffers) -> Tensor:
        return scratch("curvatures", 0, CURVATURE_FLOATS)

    def image_tangents(self, tangents: Tensor, weights: Tensor | None, scratch: Buffers) -> Tensor:
        """J v, times `weights` [H, W, 3] where they are given."""
        out = scratch("image tangents", *self.image.shape)
        arguments = Arguments(
            "BlendTangentArguments",
            forward=self._forward,
            tangents=tangents,
            weights=weights,
            image_tangents=out,
        )
        self._blender.blend_tangent(arguments)
        return out

    def gradients(
        self, d_image: Tensor, d_alpha: Tensor | None, scratch: Buffers
    ) -> tuple[Tensor, Tensor]:
        """Jᵀu as far as the splats [N, 8] and their colours [N, 3]."""
        d_splats = scratch("splat gradients", self._count, SPLAT_FLOATS)
        d_colors = scratch("color gradients", self._count, 3)
        arguments = Arguments(
            "BlendBackwardArguments",
            forward=self._forward,
            image_gradients=d_image,
            alpha_gradients=d_alpha,
            splat_gradients=d_splats,
            feature_gradients=d_colors,
            absolute_gradients=None,
        )
        self._blender.blend_backward(arguments)
        return d_splats, d_colors

    def curvatures(self, weights: Tensor, scratch: Buffers) -> Tensor:
        """[N, CURVATURE_FLOATS]: each visible splat's block of JᵀWJ."""
        out = scratch("curvatures", self._count, CURVATURE_FLOATS)
        arguments = Arguments(
            "BlendCurvatureArguments", forward=self._forward, weights=weights, curvatures=out
        )
        self._blender.blend_curvature(arguments)
        return out
