"""Videos from one camera: a patterned floor and wall, and a board that slides and bobs."""

from fractions import Fraction

import av
import cv2
import numpy as np
from scipy.spatial.transform import Rotation

WIDTH, HEIGHT, FOCAL, FRAMES = 192, 128, 170.0, 21
BOARD_DISTANCE, WALL_DISTANCE = 3.2, 6.0
# Uneven, as a phone's are in poor light.
MILLISECONDS = np.cumsum([0, *[40] * 10, *[60] * 10])
TIMES = MILLISECONDS / MILLISECONDS[-1]
K = np.array([[FOCAL, 0, WIDTH / 2], [0, FOCAL, HEIGHT / 2], [0, 0, 1]])


def pose(time, walk, pan):
    """World to camera. x is right and y down, and the floor is at y = 1."""
    turn = Rotation.from_euler("yx", [pan * (time - 0.5), 10], degrees=True).as_matrix()
    position = walk * np.array([time - 0.5, -0.1 * time, 0.4 * time])
    return np.vstack([np.column_stack([turn, -turn @ position]), [0, 0, 0, 1]])


def board_corner(time):
    return np.array([0.2 - 1.2 * time, -0.2 - 0.25 * np.sin(np.pi * time), BOARD_DISTANCE])


def _pattern(seed, side, tint):
    random = np.random.default_rng(seed)
    layers = [random.random((side // cell,) * 2 + (3,), np.float32) for cell in (5, 16)]
    layers = [cv2.resize(0.6 * x[..., :1] + 0.4 * x, (side, side), interpolation=2) for x in layers]
    return np.dstack([np.clip(sum(layers) - 0.5, 0, 1) * tint, np.ones((side, side))])


def picture(time, world_to_camera):
    planes = [
        (_pattern(0, 480, [0.7, 0.8, 1]), [-8, -6, WALL_DISTANCE], [16, 0, 0], [0, 12, 0]),
        (_pattern(1, 320, [0.7, 1, 0.7]), [-5, 1, 2], [10, 0, 0], [0, 0, WALL_DISTANCE - 2]),
        (_pattern(2, 48, [1, 0.3, 0.2]), board_corner(time), [0.8, 0, 0], [0, 1.2, 0]),
    ]
    image = np.zeros((2 * HEIGHT, 2 * WIDTH, 3))
    to_pixels = [[2, 0, -0.5], [0, 2, -0.5], [0, 0, 1]] @ K @ world_to_camera[:3]
    for pattern, corner, right, down in planes:
        axes = np.array([[*right, 0], [*down, 0], [*corner, 1]]).T / [*pattern.shape[:2], 1]
        seen = cv2.warpPerspective(pattern, to_pixels @ axes, image.shape[1::-1])
        image = image * (1 - seen[..., 3:]) + seen[..., :3]
    return (255 * cv2.resize(image, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA)).astype(np.uint8)


def film(path, walk=1.6, pan=8.0):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", 25, width=WIDTH, height=HEIGHT, pix_fmt="bgr0")
        stream.codec_context.time_base = Fraction(1, 1000)
        for time, stamp in zip(TIMES, MILLISECONDS, strict=True):
            frame = av.VideoFrame.from_ndarray(picture(time, pose(time, walk, pan)), "rgb24")
            frame.pts, frame.time_base = 500 + int(stamp), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
