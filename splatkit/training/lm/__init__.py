"""Levenberg-Marquardt: on each Gaussian alone in `block_step`, and on all at once in `joint`."""
