"""The plane that most of a survey's points lie on."""

import numpy as np

_FITS = 5


def ground_plane(points: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An origin, and axes as rows. The last is the normal, on the side of the cameras."""
    # Each fit drops the half that is farthest from the last, such as roofs and strays.
    origin = np.median(points, 0)
    inliers = points[_nearer_half(np.linalg.norm(points - origin, axis=1), 0.95)]
    for _ in range(_FITS):
        origin = inliers.mean(0)
        axes = np.linalg.eigh(np.cov(inliers.T))[1].T[::-1]
        inliers = points[_nearer_half(np.abs((points - origin) @ axes[2]))]
    up = axes[2] * (1 if np.median((positions - origin) @ axes[2]) >= 0 else -1)
    return origin, np.stack([axes[0], np.cross(up, axes[0]), up])


def _nearer_half(distances: np.ndarray, share: float = 0.5) -> np.ndarray:
    return distances <= np.quantile(distances, share)
