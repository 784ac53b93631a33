"""Sorting and blending on a GPU, in buffers that are sized beforehand."""

import ctypes
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from splatkit.core.errors import InputError
from splatkit.kernels.arguments import Arguments, constant, struct_type
from splatkit.kernels.cuda import catalogue
from splatkit.kernels.cuda.driver import Driver, Kernel, Repeats
from splatkit.kernels.cuda.families import surfels
from splatkit.kernels.cuda.grids import blocks_for, launch_rows, pixels_per_lane, specialised
from splatkit.kernels.status import Status

MAX_PAIRS = 2**31 - 2**20
_WARP = 32
_LEAST_HEADROOM, _HEADROOM = 1.2, 1.5
_FIRST_PAIRS_PER_SPLAT, _MOST_FIRST_PAIRS = 2, 2**24
_BLOCKS_THAT_FILL_A_GPU = 1024
_TILE_PIXELS = constant("TILE_SIZE") ** 2
_PIECE, _RUN = constant("PIECE_PAIRS"), constant("RUN_PAIRS")
_TOTALS_WORDS = ctypes.sizeof(struct_type("ListTotals")) // 4


class CudaBlender:
    def __init__(self, driver: Driver, device: torch.device) -> None:
        self._driver, self._device = driver, device
        self._buffers: dict[str, Tensor] = {}
        self._repeats: Repeats = {}
        self._shape: tuple[object, ...] | None = None
        self._capacity = 0

    def prepare(self, frame: Arguments, pairs: int = 0, playback: bool = False) -> None:
        struct = frame.struct
        width, height = struct.width, struct.height
        if pairs > MAX_PAIRS:
            cause = f"its splats cover {pairs:,} tiles in all, and the limit is {MAX_PAIRS:,}"
            raise InputError(f"A {width}x{height} frame", cause, "Render it smaller or in parts")
        tile = catalogue.REGION if playback else catalogue.TILE
        columns, rows = blocks_for(width, tile[0]), blocks_for(height, tile[1])
        tiles, is_batched = columns * rows * struct.views, struct.views > 1 or bool(struct.order)
        capacity, channels = self._capacity, struct.feature_count + struct.with_depth
        if pairs * _LEAST_HEADROOM > capacity or capacity == 0:
            guess = min(_FIRST_PAIRS_PER_SPLAT * struct.count, _MOST_FIRST_PAIRS) + tiles
            capacity = min(MAX_PAIRS, max(guess, int(pairs * _HEADROOM)))
        shape = columns, rows, tiles, is_batched, channels, playback, capacity
        if shape != self._shape:
            self._shape, self._capacity = None, 0  # until all is there, in case memory runs out
            self._binning, self._tiles = catalogue.binning(tile, is_batched), tiles
            self._is_batched = is_batched
            self._threads = _TILE_PIXELS // pixels_per_lane(channels)
            self._has_checkpoints = not playback and channels <= constant(
                "MOST_CHECKPOINT_CHANNELS"
            )
            self._lay_out(columns, rows, channels, capacity)
            self._shape, self._capacity = shape, capacity

    def count_pairs(self, frame: Arguments, status: Status) -> None:
        def work() -> None:
            bins = Arguments("BinArguments", frame=frame, pairs=self._pairs, status=status.tensor)
            self._driver.zero(self._zeroed)
            self._launch_splats(self._binning.count_pairs, bins)
            launch_rows(self._driver, self._binning.allocate_lists, self._tiles, bins)

        self._repeat(work, frame, status.tensor.data_ptr())

    def blend(self, arguments: Arguments) -> None:
        frame = arguments.struct
        kernel = catalogue.blend(frame.feature_count, frame.with_depth, bool(frame.median_splats))
        self._sort_and_launch(arguments, kernel, self._forward_blocks, self._threads)

    def blend_backward(self, arguments: Arguments) -> None:
        frame, absolute = arguments.struct.forward, bool(arguments.struct.absolute_gradients)
        channels = frame.feature_count, frame.with_depth, absolute
        clear = specialised(catalogue.clear_gradients(*channels), self._is_batched)
        launch_rows(self._driver, clear, frame.count, arguments)
        struct = self._on_lists(arguments)
        self._launch_pieces(catalogue.blend_backward(*channels), struct)

    def play(self, arguments: Arguments) -> None:
        (width, height), threads = catalogue.REGION, constant("PLAY_THREADS")
        cells = self._tiles * width * height // constant("PLAY_CELL_SIZE") ** 2
        self._sort_and_launch(arguments, catalogue.PLAY, cells * _WARP // threads, threads)

    def blend_tangent(self, arguments: Arguments) -> None:
        struct = self._on_lists(arguments)
        self._driver.launch(catalogue.blend_tangent(), self._tiles, self._threads, struct)

    def blend_curvature(self, arguments: Arguments) -> None:
        self._driver.zero(arguments.values["curvatures"])
        struct = self._on_lists(arguments)
        self._launch_pieces(catalogue.blend_curvature(), struct)

    def blend_surfels(self, arguments: Arguments) -> None:
        kernel = surfels.blend(arguments.struct.frame.feature_count)
        self._sort_and_launch(arguments, kernel, self._forward_blocks, self._threads)

    def blend_surfels_backward(self, arguments: Arguments) -> None:
        self._driver.zero(arguments.values["sums"])
        kernel = surfels.blend_backward(arguments.struct.forward.frame.feature_count)
        self._launch_pieces(kernel, self._on_lists(arguments))

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def _on_lists(self, arguments: Arguments) -> Arguments:
        return Arguments(f"Tile{arguments.struct_name}", blend=arguments, pairs=self._pairs)

    def _sort_and_launch(
        self, arguments: Arguments, forward: Kernel, blocks: int, threads: int
    ) -> None:
        """Fill and sort the lists that `count_pairs` made room for, and run a forward pass."""

        def work() -> None:
            frame = arguments.values.get("frame", arguments)
            bins = Arguments("BinArguments", frame=frame, pairs=self._pairs, status=None)
            kernels, launch, pieces = self._binning, self._driver.launch, self._stretches(_PIECE)
            self._launch_splats(kernels.emit_pairs, bins)
            launch(kernels.sort_runs, self._stretches(_RUN), constant("SORT_THREADS"), bins)
            if frame.struct.count > constant("LONG_RUN_PAIRS"):
                launch(kernels.merge_long_lists, min(pieces, _BLOCKS_THAT_FILL_A_GPU), _PIECE, bins)
            launch(kernels.merge_runs, pieces, _PIECE, bins)
            launch(
                specialised(forward, self._is_batched), blocks, threads, self._on_lists(arguments)
            )

        self._repeat(work, arguments, forward.name)

    def _repeat(self, work: Callable[[], None], arguments: Arguments, rest: Hashable) -> None:
        """`rest` is whatever else, beside these arguments and the lists, decides the commands."""
        key = bytes(arguments.struct), bytes(self._pairs.struct), self._shape, rest
        self._driver.repeat(work, key, self._repeats)

    def _launch_splats(self, kernel: Kernel, bins: Arguments) -> None:
        """Where there are few splats, each may cover many tiles, so several blocks share them."""
        threads = constant("BIN_THREADS")
        blocks = max(1, blocks_for(bins.struct.frame.count, threads))
        sharing = min(blocks_for(self._tiles, threads), blocks_for(_BLOCKS_THAT_FILL_A_GPU, blocks))
        self._driver.launch(kernel, (blocks, sharing), threads, bins)

    def _launch_pieces(self, kernel: Kernel, struct: Arguments) -> None:
        """On the grid that `Patch::of_piece` expects."""
        blocks = self._stretches(_PIECE) if self._has_checkpoints else self._tiles
        self._driver.launch(specialised(kernel, self._is_batched), blocks, self._threads, struct)

    @property
    def _forward_blocks(self) -> int:
        """The most that `Patch::of_forward_pass` can use: a crowded tile gets two."""
        return self._tiles + min(self._tiles, self._capacity >> constant("CROWDED_FROM_POWER"))

    def _stretches(self, size: int) -> int:
        """The most that cutting the lists at the multiples of `size` can make."""
        return blocks_for(self._capacity, size) + self._tiles

    def _lay_out(self, columns: int, rows: int, channels: int, capacity: int) -> None:
        tiles, cuts, buffer = self._tiles, blocks_for(capacity, _PIECE), self._buffer
        vars(self).pop("_pairs", None)  # so that outgrown buffers are freed first
        self._zeroed = buffer("counters", _TOTALS_WORDS + tiles * constant("COUNTER_STRIDE"))
        checkpoints = cuts * (1 + channels) * _TILE_PIXELS * self._has_checkpoints
        self._pairs = Arguments(
            "SortedPairs",
            totals=self._zeroed[:_TOTALS_WORDS],
            counters=self._zeroed[_TOTALS_WORDS:],
            ranges=buffer("ranges", 2 * tiles),
            schedule=buffer("schedule", constant("LENGTH_CLASSES") * tiles),
            cut_tiles=buffer("cut tiles", cuts),
            keys=buffer("keys", capacity, torch.int64),
            entries=buffer("entries", capacity, torch.int64),
            stops=buffer("stops", tiles * _TILE_PIXELS // _WARP),
            checkpoints=buffer("checkpoints", checkpoints, torch.float32),
            capacity=capacity,
            columns=columns,
            rows=rows,
            tile_count=tiles,
        )

    def _buffer(self, name: str, count: int, dtype: torch.dtype = torch.int32) -> Tensor:
        if name not in self._buffers or len(self._buffers[name]) < count:
            self._buffers.pop(name, None)
            self._buffers[name] = torch.empty(count, dtype=dtype, device=self._device)
        return self._buffers[name][:count]
