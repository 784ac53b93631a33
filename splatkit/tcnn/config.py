"""Reading tiny-cuda-nn's configs. Whatever we lack is refused by its name, never ignored."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np

from splatkit.core.errors import InputError
from splatkit.fields.specs import (
    WIDTHS,
    Activation,
    GridSpec,
    NetworkSpec,
    TiledGridSpec,
    check_choice,
)
from splatkit.scenes.text import read_json


def load_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A JSON file, which may have comments and trailing commas as tiny-cuda-nn's own do."""
    config = read_json(Path(path))
    if not isinstance(config, dict):
        raise InputError(path, "holds no JSON object", 'Pass a file with "encoding" and "network"')
    return config


class Options:
    """One component's config. Each option is taken once, and `finish` refuses those left."""

    def __init__(self, subject: str, config: Any) -> None:
        if not isinstance(config, Mapping):
            raise InputError(subject, f"is a {type(config).__name__}", "Pass a dict of options")
        self._subject, self._left = subject, dict(config)

    def take(self, name: str, default: Any = None) -> Any:
        return self._left.pop(name, default)

    def choice(self, name: str, choices: Sequence[str], default: str | None = None) -> str:
        """In lower case. Without a default, it is the first choice."""
        value = self.take(name, default or choices[0])
        if str(value).lower() not in map(str.lower, choices):
            raise self.refusal(name, value, f"Use {', '.join(choices)}")
        return str(value).lower()

    def number(self, name: str, default: float) -> float:
        value = self.take(name, default)
        try:
            if math.isfinite(number := float(value)):
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise self.refusal(name, value, "Give a finite number")

    def whole(self, name: str, default: int, low: int = 1, high: int = 2**24) -> int:
        value = self.number(name, default)
        if not (value.is_integer() and low <= value <= high):
            raise self.refusal(name, f"{value:g}", f"Give a whole number from {low} to {high}")
        return int(value)

    def among(self, name: str, default: int, choices: tuple[int, ...]) -> int:
        check_choice(f"{self._subject} {name}", value := self.whole(name, default), choices)
        return value

    def refusal(self, name: str, value: Any, remedy: str) -> InputError:
        return InputError(f"{self._subject} {name}", f"is {value}, which is not supported", remedy)

    def finish(self) -> None:
        for name, value in self._left.items():
            raise self.refusal(name, value, "Leave that option out")


def network_spec(config: Any, inputs: int, outputs: int) -> NetworkSpec:
    options = Options("network option", config)
    options.choice("otype", ("FullyFusedMLP", "CutlassMLP", "MLP", "MegakernelMLP"))
    options.choice("feedback_alignment", ("False",))
    activations: Any = (
        options.choice(name, get_args(Activation), default)
        for name, default in (("activation", "relu"), ("output_activation", "none"))
    )
    width = options.among("n_neurons", 128, WIDTHS)
    spec = NetworkSpec(
        inputs, outputs, width, options.whole("n_hidden_layers", 5, 1, 8), *activations
    )
    options.finish()
    return spec


def grid_spec(options: Options, otype: str, dimensions: int) -> GridSpec:
    """`n_probes` and `log2_probe_slots` are our own additions."""
    if dimensions not in (2, 3, 4):
        raise options.refusal("n_dims_to_encode", dimensions, "A grid takes 2, 3 or 4 dimensions")
    kind = options.choice("type", ("Hash", "Dense", "Tiled"), otype.removesuffix("grid"))
    options.choice("hash", ("CoherentPrime",))
    options.choice("stochastic_interpolation", ("False",))
    options.choice("fixed_point_pos", ("False",))
    features = options.among("n_features_per_level", 2, (1, 2, 4, 8))
    in_all = options.whole("n_features", options.whole("n_grid_features", 16 * features))
    log2_rows = options.whole("log2_hashmap_size", 19, 3, 30)
    levels = options.whole("n_levels", in_all // features, 1, 128)
    coarsest = options.whole("base_resolution", 16)
    return (TiledGridSpec if kind == "tiled" else GridSpec)(
        dimensions,
        levels,
        features,
        coarsest,
        options.number(
            "per_level_scale", _dense_growth(coarsest, levels) if kind == "dense" else 2.0
        ),
        log2_rows if kind == "hash" else 0,
        options.among("n_probes", 1, (1, 2, 4, 8, 16)),
        options.whole("log2_probe_slots", min(log2_rows + 4, 22), 3, 26),
        options.choice("interpolation", ("Linear", "Smoothstep")) == "smoothstep",
    )


def _dense_growth(coarsest: int, levels: int) -> float:
    """Ends at a resolution of 256. Each step is rounded as in tiny-cuda-nn, which has floats."""
    logarithm = np.float32(math.log(np.float32(256 / coarsest)))
    return float(np.float32(math.exp(logarithm / np.float32(max(levels - 1, 1)))))
