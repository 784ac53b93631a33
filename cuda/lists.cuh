// Reading the tiles' lists: which stretch of which list a block takes, and a warp's own splats in
// it.
#pragma once

#include "arguments/tiles.h"
#include "row_access.cuh"

// After an overflow, every list counts as empty.
MATH int pair_count(const SortedPairs& pairs) {
  const unsigned long long needed = pairs.totals->pairs;
  return needed > (unsigned long long)pairs.capacity ? 0 : int(needed);
}

// Tiles are numbered row by row, and view by view.
struct TilePlace {
  int column, row, view = 0;

  MATH TilePlace(const SortedPairs& pairs, int tile)
      : column(tile % pairs.columns), row(tile / pairs.columns) {
    if (BATCHED) view = row / pairs.rows, row %= pairs.rows;
  }
};

template <int SIZE>
MATH int next_cut(int position, int end) {
  return min(end, (position & -SIZE) + SIZE);
}

// The pairs from `begin` to `end` of a tile's list, which runs from `list_begin` to `list_end`.
struct Stretch {
  int tile, list_begin, list_end, begin, end;

  static MATH Stretch whole(const SortedPairs& pairs, int tile) {
    const bool fits = pair_count(pairs) > 0;
    const int begin = fits ? pairs.ranges[2 * tile] : 0,
              end = fits ? pairs.ranges[2 * tile + 1] : 0;
    return {tile, begin, end, begin, end};
  }

  // The whole list that is about the `rank`-th longest. Long ones start first, so that they do not
  // end last. All lanes must call it.
  static MATH Stretch by_length(const SortedPairs& pairs, int rank) {
    const int lane = lane_index();
    const int own = lane < LENGTH_CLASSES ? pairs.totals->tiles[LENGTH_CLASSES - 1 - lane] : 0;
    const int through_own = warp_inclusive_scan(own);
    const int longer_classes = __popc(__ballot_sync(FULL_WARP, through_own <= rank));
    const int place = rank - __shfl_sync(FULL_WARP, through_own - own, longer_classes);
    const int length_class = LENGTH_CLASSES - 1 - longer_classes;
    return whole(pairs, pairs.schedule[length_class * pairs.tile_count + place]);
  }

  // This block's share of the lists, cut at the multiples of SIZE. The grid has a block for each
  // multiple, and then one for the start of each list. A block may get nothing.
  template <int SIZE>
  static MATH Stretch between_cuts(const SortedPairs& pairs, int block = blockIdx.x) {
    const int cuts = (pairs.capacity + SIZE - 1) / SIZE;
    const bool is_cut = block < cuts;
    if (is_cut && block * SIZE >= pair_count(pairs)) return {};
    Stretch part =
        whole(pairs, is_cut ? pairs.cut_tiles[block * (SIZE / PIECE_PAIRS)] : block - cuts);
    if (is_cut && block * SIZE == part.list_begin) return {};
    if (is_cut) part.begin = block * SIZE;
    part.end = next_cut<SIZE>(part.begin, part.list_end);
    return part;
  }
};

// Writes to `queue` the splats that reach any of `cells`, among up to PIECE_PAIRS pairs from
// `begin` on, and returns how many. All lanes must call it.
MATH int gather_splats(const SortedPairs& pairs, int begin, int end, unsigned cells, int* queue) {
  constexpr int PER_LANE = PIECE_PAIRS / WARP_SIZE;
  const uint2* own = reinterpret_cast<const uint2*>(pairs.entries) + begin + lane_index();
  const int left = end - begin - lane_index();
  uint2 entries[PER_LANE];
  UNROLL
  for (int i = 0; i < PER_LANE; ++i)
    entries[i] = i * WARP_SIZE < left ? own[i * WARP_SIZE] : make_uint2(0, 0);

  int count = 0;
  UNROLL
  for (int i = 0; i < PER_LANE; ++i) {
    const bool reaches = entries[i].y & cells;
    const unsigned lanes = __ballot_sync(FULL_WARP, reaches);
    if (reaches) queue[count + __popc(lanes & lanes_below())] = entries[i].x;
    count += __popc(lanes);
  }
  __syncwarp();
  return count;
}
