"""Sorting and blending on a GPU, in buffers that are sized beforehand."""

import torch
from torch import Tensor

from splatkit.core.errors import InputError
from splatkit.kernels.arguments import Arguments, constant
from splatkit.kernels.backend import Status
from splatkit.kernels.cuda import catalogue
from splatkit.kernels.cuda.driver import Driver, Kernel
from splatkit.kernels.cuda.families import surfels
from splatkit.kernels.cuda.grids import blocks_for, launch_rows
from splatkit.kernels.cuda.sort import PrefixSum, RadixSort

MAX_PAIRS = 2**31 - 2**10
_WARP = 32
_HEADROOM = 1.25
_FIRST_PAIRS_PER_SPLAT = 2
_MOST_PAIR_THREADS = 2**19


class CudaBlender:
    # Blenders are shared, and tensors made in inference mode could not be filled outside it.
    @torch.inference_mode(False)
    def __init__(self, driver: Driver, device: torch.device) -> None:
        self._driver, self._device = driver, device
        self._row_capacity = self._pair_capacity = -1
        self._visible = torch.zeros(1, dtype=torch.int64, device=device)
        self._visible_count = self._visible.view(torch.int32)[:1]
        self._needed_pairs = torch.zeros(1, dtype=torch.int64, device=device)
        self._count, self._pair_count = self._integers(1), self._integers(1)
        self._counted_rows = -1
        self._ranges = self._blended = self._batch_counts = self._integers(0)

    def prepare(self, count: int, width: int, height: int, channels: int, pairs: int = 0) -> None:
        if pairs > MAX_PAIRS:
            cause = f"its splats cover {pairs:,} tiles in all, and the limit is {MAX_PAIRS:,}"
            raise InputError(f"A {width}x{height} frame", cause, "Render it smaller or in parts")
        if count != self._counted_rows:
            self._count.fill_(count)
            self._counted_rows = count
        if count > self._row_capacity:
            self._allocate_rows(int(count * _HEADROOM))
        columns, rows = _grid(width, height, catalogue.TILE)
        tiles = columns * rows
        if pairs > self._pair_capacity:
            wanted = max(pairs, _FIRST_PAIRS_PER_SPLAT * count + tiles)
            self._allocate_pairs(min(MAX_PAIRS, int(wanted * _HEADROOM)))
        patches = _tile_threads(channels) // _WARP
        batches = self._pair_capacity // _WARP + tiles + 1
        self._ranges = self._at_least(self._ranges, 2 * tiles)
        self._batch_counts = self._at_least(self._batch_counts, tiles * patches)
        self._blended = self._at_least(self._blended, batches * patches)

    def blend(self, arguments: Arguments, status: Status) -> None:
        frame = arguments.struct
        self._sort_into_tiles(arguments, status)
        kernel = catalogue.blend(frame.feature_count, frame.with_depth, bool(frame.median_splats))
        self._launch_tiles(kernel, "TileBlendArguments", arguments)

    def blend_backward(self, arguments: Arguments) -> None:
        frame, absolute = arguments.struct.forward, bool(arguments.struct.absolute_gradients)
        for name in ("splat_gradients", "feature_gradients", "absolute_gradients"):
            if arguments.values[name] is not None:
                self._driver.zero(arguments.values[name])
        kernel = catalogue.blend_backward(frame.feature_count, frame.with_depth, absolute)
        self._launch_tiles(kernel, "TileBlendBackwardArguments", arguments)

    def play(self, arguments: Arguments, status: Status) -> None:
        frame, threads = arguments.struct, constant("PLAY_THREADS")
        regions, splats = self._sort(arguments, status, catalogue.REGION)
        lists = Arguments(
            "RegionLists",
            ranges=self._ranges,
            splats=splats,
            patches=regions,
            pair_count=self._pair_count,
        )
        struct = Arguments("PlayArguments", blend=arguments, lists=lists)
        launch_rows(self._driver, catalogue.MARK_PATCHES, self._pair_threads, struct)
        side = constant("PLAY_PATCH_SIZE")
        grid = _grid(frame.width, frame.height, (side * threads // _WARP, side))
        self._driver.launch(catalogue.PLAY, grid, threads, struct)

    def blend_tangent(self, arguments: Arguments) -> None:
        self._launch_tiles(catalogue.blend_tangent(), "TileBlendTangentArguments", arguments)

    def blend_curvature(self, arguments: Arguments) -> None:
        self._driver.zero(arguments.values["curvatures"])
        self._launch_tiles(catalogue.blend_curvature(), "TileBlendCurvatureArguments", arguments)

    def blend_surfels(self, arguments: Arguments, status: Status) -> None:
        self._sort_into_tiles(arguments.values["frame"], status)
        kernel = surfels.blend(arguments.struct.frame.feature_count)
        self._launch_tiles(kernel, "TileBlendSurfelsArguments", arguments)

    def blend_surfels_backward(self, arguments: Arguments) -> None:
        self._driver.zero(arguments.values["sums"])
        kernel = surfels.blend_backward(arguments.struct.forward.frame.feature_count)
        self._launch_tiles(kernel, "TileBlendSurfelsBackwardArguments", arguments)

    @property
    def nbytes(self) -> int:
        owners = [self, *(v for v in vars(self).values() if isinstance(v, PrefixSum | RadixSort))]
        held = [value for owner in owners for value in vars(owner).values()]
        return sum(value.nbytes for value in held if isinstance(value, Tensor))

    def _launch_tiles(self, kernel: Kernel, struct_name: str, arguments: Arguments) -> None:
        """Launch a kernel that walks the latest lists."""
        struct = Arguments(struct_name, blend=arguments, pairs=self._sorted)
        self._driver.launch(kernel, self._grid, self._threads, struct)

    def _sort_into_tiles(self, blend: Arguments, status: Status) -> None:
        frame = blend.struct
        _, splats = self._sort(blend, status, catalogue.TILE)
        self._grid = _grid(frame.width, frame.height, catalogue.TILE)
        self._threads = _tile_threads(frame.feature_count + frame.with_depth)
        self._sorted = Arguments(
            "SortedPairs",
            ranges=self._ranges,
            splats=splats,
            blended=self._blended,
            batch_counts=self._batch_counts,
        )

    def _sort(
        self, blend: Arguments, status: Status, tile: tuple[int, int]
    ) -> tuple[Tensor, Tensor]:
        """Fill in each tile's range of pairs, and return each pair's tile and splat."""
        driver, frame, kernels = self._driver, blend.struct, catalogue.binning(tile)
        bins = Arguments(
            "BinArguments",
            splats=blend.values["splats"],
            tile_counts=self._tile_counts,
            offsets=self._offsets,
            depth_keys=self._depth_keys,
            order=self._order,
            visible_count=self._visible_count,
            needed_pairs=self._needed_pairs,
            pair_count=self._pair_count,
            pair_tiles=self._pair_tiles,
            pair_splats=self._pair_splats,
            status=status.tensor,
            count=frame.count,
            capacity=self._pair_capacity,
            width=frame.width,
            height=frame.height,
        )
        launch_rows(driver, kernels.count_tiles, frame.count, bins)
        self._prefix_sum.exclusive(self._offsets, self._count, self._visible)
        launch_rows(driver, kernels.list_visible, frame.count, bins)
        _, order = self._depth_sort.sort(self._depth_keys, self._order, self._visible_count, 32)
        assert order is self._order, "an even number of passes ends where it began"
        launch_rows(driver, kernels.order_tile_counts, frame.count, bins)
        self._prefix_sum.exclusive(self._offsets, self._visible_count, self._needed_pairs)
        launch_rows(driver, kernels.emit_pairs, frame.count, bins)

        columns, rows = _grid(frame.width, frame.height, tile)
        bits = max(1, (columns * rows - 1).bit_length())
        tiles, splats = self._tile_sort.sort(
            self._pair_tiles, self._pair_splats, self._pair_count, bits
        )
        driver.zero(self._ranges)
        ranges = Arguments(
            "TileRangeArguments",
            sorted_tiles=tiles,
            pair_count=self._pair_count,
            ranges=self._ranges,
        )
        launch_rows(driver, kernels.find_tile_ranges, self._pair_threads, ranges)
        return tiles, splats

    def _allocate_rows(self, capacity: int) -> None:
        self._row_capacity = -1  # until all is there, in case memory runs out
        self._tile_counts, self._offsets = self._integers(capacity), self._integers(capacity)
        self._depth_keys, self._order = self._integers(capacity), self._integers(capacity)
        self._prefix_sum = PrefixSum(self._driver, capacity, self._device)
        self._depth_sort = RadixSort(self._driver, capacity, self._device)
        self._row_capacity = capacity

    def _allocate_pairs(self, capacity: int) -> None:
        self._pair_capacity = -1
        self._pair_tiles, self._pair_splats = self._integers(capacity), self._integers(capacity)
        self._tile_sort = RadixSort(self._driver, capacity, self._device)
        self._pair_capacity, self._pair_threads = capacity, min(capacity, _MOST_PAIR_THREADS)

    def _integers(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.int32, device=self._device)

    def _at_least(self, buffer: Tensor, count: int) -> Tensor:
        return buffer if len(buffer) >= count else self._integers(count)


def _grid(width: int, height: int, tile: tuple[int, int]) -> tuple[int, int]:
    return blocks_for(width, tile[0]), blocks_for(height, tile[1])


def _tile_threads(channels: int) -> int:
    return constant("TILE_SIZE") ** 2 // catalogue.pixels_per_lane(channels)
