"""Which value of a stored row is which, and the columns that they decode to."""

import numpy as np

from splatkit.core.geometry import Array, library_of

SCALES, ROTATION, OPACITY, COLORS = slice(0, 3), slice(3, 6), 6, slice(7, None)
LEAST_OPACITY = 2.0**-12
# Rows Y, U and V of an orthonormal basis, in which colour channels are nearly uncorrelated.
OPPONENT_AXES = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]], np.float32)
OPPONENT_AXES /= np.linalg.norm(OPPONENT_AXES, axis=1, keepdims=True)


def value_count(degree: int) -> int:
    return COLORS.start + 3 * (degree + 1) ** 2


def from_values(values: Array) -> dict[str, Array]:
    """The standard columns other than `means`."""
    library = library_of(values)
    axes = library.asarray(OPPONENT_AXES, **({} if library is np else {"device": values.device}))
    colors = (values[:, COLORS].reshape(-1, 3) @ axes).reshape(len(values), -1, 3)
    # The inverse of the stereographic projection, which spaces rotations almost evenly.
    rotation = values[:, ROTATION]
    square = (rotation * rotation).sum(1)[:, None]
    opacities = values[:, OPACITY].clip(LEAST_OPACITY, 1 - LEAST_OPACITY)
    return {
        "log_scales": values[:, SCALES],
        "quaternions": library.hstack([1 - square, 2 * rotation]) / (1 + square),
        "opacity_logits": library.log(opacities / (1 - opacities)),
        "sh0": colors[:, 0],
        "sh_rest": colors[:, 1:],
    }
