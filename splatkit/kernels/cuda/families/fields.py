"""Neural fields. Kernels are specialised for the shapes of their grid and their networks."""

from types import SimpleNamespace
from typing import Any

from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.cuda.driver import Driver, Kernel
from splatkit.kernels.cuda.families import Launcher
from splatkit.kernels.cuda.grids import blocks_for

Defines = tuple[tuple[str, int], ...]
_PACK = Kernel("fields/pack.cu", "pack_network")
_TILES = Kernel("fields/network_tiles.cu", "run_network_tiles")
_MOST_COLUMNS_IN_REGISTERS = 128
_PER_RAY = (
    "pixel_rays",
    "encode_directions",
    "list_samples",
    "resample",
    "composite",
    "composite_backward",
)
# Each block ends with an atomic addition to every weight, so there are only enough to fill a GPU.
_BACKWARD_BLOCKS = 256
# More rays for each lane keep it busy while others finish long ones, but leave fewer warps.
_FEWEST_MARCHING_BLOCKS, _MOST_RAYS_PER_LANE = 1024, 8


def _grid_defines(grid: Any) -> Defines:
    names = ("dimensions", "features", "probes", "is_smooth")
    return tuple((f"GRID_{name.upper()}", getattr(grid, name)) for name in names)


def _network_defines(network: Any) -> Defines:
    names = ("inputs", "width", "hidden_layers", "outputs", "activation", "output_activation")
    return tuple((name.upper(), getattr(network, name)) for name in names)


def _backward_threads(network: Any) -> int:
    """As many as 32 kB of shared memory serve."""
    return 256 if max(network.inputs, network.width, network.outputs) <= 64 else 128


def _grid_kernel(name: str, grid: Any) -> Kernel:
    return Kernel("fields/grid.cu", name, _grid_defines(grid))


def _network_kernel(name: str, network: Any, wants_weights: bool = True) -> Kernel:
    own = ("BACKWARD_THREADS", _backward_threads(network)), ("WANTS_WEIGHTS", int(wants_weights))
    return Kernel("fields/network.cu", name, _network_defines(network) + own)


def _query_kernel(grid: Any, network: Any) -> Kernel:
    return Kernel("fields/query.cu", "query_field", _grid_defines(grid) + _network_defines(network))


def _march_kernel(grid: Any, density: Any, color: Any) -> Kernel:
    of_color = tuple((f"COLOR_{name}", value) for name, value in _network_defines(color)[:3])
    defines = _grid_defines(grid) + _network_defines(density) + of_color
    return Kernel("fields/march.cu", "march_field", defines)


def _optimiser_kernel(name: str, probes: int = 2) -> Kernel:
    return Kernel("fields/optimise.cu", name, (("GRID_PROBES", probes),))


def _launch(driver: Driver, kernel: Kernel, items: int, args: Arguments, layers: int = 1) -> None:
    threads = constant("FIELD_THREADS")
    driver.launch(kernel, (blocks_for(items, threads), layers), threads, args)


def _pack(driver: Driver, network: Arguments) -> None:
    if (weights := network.values["weights"]) is not None:
        _launch(driver, _PACK, weights.numel() // 4, network, 2)


def _encode(driver: Driver, args: Arguments) -> None:
    grid = args.struct.grid
    _launch(driver, _grid_kernel("encode", grid), args.struct.count, args, grid.level_count)


def _encode_backward(driver: Driver, args: Arguments) -> None:
    grid, count = args.struct.forward.grid, args.struct.forward.count
    threads = blocks_for(count, constant("POINTS_IN_A_ROW"))
    name = "encode_double_backward" if args.struct.directions else "encode_backward"
    _launch(driver, _grid_kernel(name, grid), threads, args, grid.level_count)


def _run_network(driver: Driver, args: Arguments) -> None:
    network = args.struct.network
    _pack(driver, args.values["network"])
    if network.width <= _MOST_COLUMNS_IN_REGISTERS:
        return _launch(driver, _network_kernel("run_network", network), args.struct.count, args)
    unused = ("output_gradients", "weight_gradients", "input_gradients", "ray_input_gradients")
    nothing = dict.fromkeys((*unused, "directions", "tangents"))
    _run_tiles(driver, Arguments("NetworkBackwardArguments", forward=args, **nothing))


def _run_network_backward(driver: Driver, args: Arguments) -> None:
    count, network = args.struct.forward.count, args.struct.forward.network
    if args.struct.directions or _has_sines(network) or network.width > _MOST_COLUMNS_IN_REGISTERS:
        return _run_tiles(driver, args)
    threads = _backward_threads(network)
    kernel = _network_kernel("run_network_backward", network, bool(args.struct.weight_gradients))
    driver.launch(kernel, min(_BACKWARD_BLOCKS, blocks_for(count, threads // 2)), threads, args)


def _has_sines(network: Any) -> bool:
    return constant("ACTIVATION_SINE") in (network.activation, network.output_activation)


def _run_tiles(driver: Driver, args: Arguments) -> None:
    forward, rows = args.values["forward"], constant("NETWORK_TILE_ROWS")
    network = forward.struct.network
    blocks = min(_BACKWARD_BLOCKS, blocks_for(forward.struct.count, rows))
    # As `NetworkTile::floats` counts them.
    buffers = 3 + (network.hidden_layers + 1) * (2 if _has_sines(network) else 1)
    floats = buffers * rows * max(network.inputs, network.width, network.outputs)
    floats *= 2 if args.struct.directions else 1
    scratch = forward.values["inputs"].new_empty(blocks * floats)
    tiles = Arguments("NetworkTilesArguments", work=args, scratch=scratch)
    driver.launch(_TILES, blocks, constant("NETWORK_TILE_THREADS"), tiles)


def _query(driver: Driver, args: Arguments) -> None:
    _pack(driver, args.values["network"])
    _launch(driver, _query_kernel(args.struct.grid, args.struct.network), args.struct.count, args)


def _march(driver: Driver, args: Arguments) -> None:
    struct = args.struct
    _pack(driver, args.values["density"])
    _pack(driver, args.values["color"])
    rays = struct.sampling.count
    per_lane = rays // (_FEWEST_MARCHING_BLOCKS * constant("FIELD_THREADS"))
    lanes = blocks_for(rays, min(max(per_lane, 1), _MOST_RAYS_PER_LANE))
    _launch(driver, _march_kernel(struct.grid, struct.density, struct.color), lanes, args)


def _per_ray(name: str) -> Launcher:
    def launch(driver: Driver, args: Arguments) -> None:
        counted = args.values.get("sampling") or args.values.get("forward") or args
        _launch(driver, Kernel("fields/rays.cu", name), counted.struct.count, args)

    return launch


def _sparse_adam(driver: Driver, args: Arguments) -> None:
    _launch(driver, _optimiser_kernel("sparse_adam"), args.struct.count, args)


def _choose_probes(driver: Driver, args: Arguments) -> None:
    kernel = _optimiser_kernel("choose_probes", args.struct.probes)
    _launch(driver, kernel, args.struct.logits.count, args)


LAUNCHERS: dict[str, Launcher] = {
    "encode": _encode,
    "encode_backward": _encode_backward,
    "run_network": _run_network,
    "run_network_backward": _run_network_backward,
    "query_field": _query,
    "march_field": _march,
    "sparse_adam": _sparse_adam,
    "choose_probes": _choose_probes,
    **{name: _per_ray(name) for name in _PER_RAY},
}


def representative_kernels() -> list[Kernel]:
    """Those of a radiance field with learned probes, and the grid that takes the most registers."""
    grid = SimpleNamespace(dimensions=3, features=4, probes=4, is_smooth=0)
    smooth = SimpleNamespace(dimensions=4, features=8, probes=1, is_smooth=1)
    lookups = ("encode", "encode_backward", "encode_double_backward")
    shape = {"inputs": 32, "width": 64, "outputs": 16, "activation": constant("ACTIVATION_RELU")}
    density = SimpleNamespace(**shape, hidden_layers=1, output_activation=0)
    color = SimpleNamespace(
        **shape, hidden_layers=2, output_activation=constant("ACTIVATION_SIGMOID")
    )
    return [
        _PACK,
        _TILES,
        *(_grid_kernel(name, each) for name in lookups for each in (grid, smooth)),
        _network_kernel("run_network_backward", color, wants_weights=False),
        *(_network_kernel(name, color) for name in ("run_network", "run_network_backward")),
        _query_kernel(grid, density),
        _march_kernel(grid, density, color),
        *(Kernel("fields/rays.cu", name) for name in _PER_RAY),
        *(_optimiser_kernel(name, 4) for name in ("sparse_adam", "choose_probes")),
    ]
