// What the two blending passes share: a tile's pixels, and its splats staged a few at a time.
//
// Both passes go splat by splat and touch only the blocks that the splat covers, with the tile's
// pixels in the first-level cache. A splat's gradient so stays in registers over the whole tile.
#pragma once

#include <type_traits>

#include "math/blend.h"
#include "tile_lists.h"

struct Tile {
  int left, top, width, height;
  int image_width;
  size_t image_row;  // `top` among the rows of all views

  Tile(const TileLists& lists, const BlendArguments& args, int index)
      : left(index % lists.columns * TILE_WIDTH),
        top(index / lists.columns % lists.rows * TILE_HEIGHT),
        width(std::min(TILE_WIDTH, args.width - left)),
        height(std::min(TILE_HEIGHT, args.height - top)),
        image_width(args.width),
        image_row(size_t(index / lists.columns / lists.rows) * args.height + top) {}

  // Calls `visit(pixel in the image, block, lane)`.
  template <class Visit>
  MATH void for_each_pixel(Visit visit) const {
    for (unsigned y = 0; y < unsigned(height); ++y) {
      const size_t row = (image_row + y) * image_width + left;
      for (unsigned x = 0; x < unsigned(width); ++x) {
        visit(row + x, y / BLOCK_HEIGHT * 8 + x / BLOCK_WIDTH,
              y % BLOCK_HEIGHT * BLOCK_WIDTH + x % BLOCK_WIDTH);
      }
    }
  }

  // A block's pixels in an image of WIDTH channels. Those beyond the edge are read as zeros.
  template <int WIDTH>
  MATH void read_block(int block, const float* image, Lanes* channels) const {
    float rows[LANES * WIDTH] = {};
    for_each_row(block, [&](size_t pixel, int lane, int count) {
      std::memcpy(rows + lane * WIDTH, image + pixel * WIDTH, count * WIDTH * sizeof(float));
    });
    load_rows<WIDTH>(rows, channels);
  }

  template <int WIDTH>
  MATH void write_block(int block, const Lanes* channels, float* image) const {
    float rows[LANES * WIDTH];
    store_rows<WIDTH>(channels, rows);
    for_each_row(block, [&](size_t pixel, int lane, int count) {
      // In the pieces that they were stored in, since a wider load would wait for the cache.
      const int piece = WIDTH < 4 ? count * WIDTH : WIDTH;
      for (int i = 0; i < count * WIDTH; i += piece)
        std::memcpy(image + pixel * WIDTH + i, rows + lane * WIDTH + i, piece * sizeof(float));
    });
  }

  // One of the tile's rows of pixels, ahead of `write_block`, which jumps from row to row.
  template <int WIDTH>
  MATH void prefetch_row(size_t row, const float* image) const {
    if (row >= size_t(height) || width < TILE_WIDTH) return;
    prefetch_floats<TILE_WIDTH * WIDTH>(image + ((image_row + row) * image_width + left) * WIDTH);
  }

 private:
  template <class Visit>
  MATH void for_each_row(int block, Visit visit) const {
    const int x = block % 8 * BLOCK_WIDTH, y = block / 8 * BLOCK_HEIGHT;
    const auto visit_rows = [&](int rows, int count) {
      for (int row = 0; row < rows; ++row)
        visit((image_row + y + row) * image_width + left + x, row * BLOCK_WIDTH, count);
    };
    // With a constant size, a copy is a few moves and no call.
    if (x + BLOCK_WIDTH <= width && y + BLOCK_HEIGHT <= height) {
      visit_rows(BLOCK_HEIGHT, BLOCK_WIDTH);
    } else if (x < width) {
      visit_rows(std::min(BLOCK_HEIGHT, height - y), std::min(BLOCK_WIDTH, width - x));
    }
  }
};

// The vectors that a block keeps, followed by one per channel.
enum BlockField { PIXEL_X, PIXEL_Y, TRANSMITTANCE, PASS_FIELD, FIRST_CHANNEL };

// CHANNELS is the number of channels, or 0 where that is known only at run time.
template <int CHANNELS>
class Blocks {
  int channels_;
  Lanes* fields_;

 public:
  // Pixels beyond the image's edge start out stopped.
  MATH Blocks(const Tile& tile, int channels) : channels_(channels) {
    thread_local std::vector<Lanes> storage;
    grow_to(storage, TILE_BLOCKS * (FIRST_CHANNEL + size_t(channels)));
    fields_ = storage.data();
    const Lanes row = round_down(lane_indices() * (1.f / BLOCK_WIDTH));
    const Lanes column = lane_indices() - row * BLOCK_WIDTH;
    for (int index = 0; index < TILE_BLOCKS; ++index) {
      Lanes* block = (*this)[index];
      block[PIXEL_X] = column + (index % 8 * BLOCK_WIDTH + 0.5f);
      block[PIXEL_Y] = row + (index / 8 * BLOCK_HEIGHT + 0.5f);
      const LaneMask inside = (block[PIXEL_X] < tile.width) & (block[PIXEL_Y] < tile.height);
      block[TRANSMITTANCE] = select(inside, 1.f, -1.f);
      for (int i = PASS_FIELD; i < FIRST_CHANNEL + this->channels(); ++i) block[i] = 0.f;
    }
  }

  MATH int channels() const { return CHANNELS ? CHANNELS : channels_; }
  MATH Lanes* operator[](size_t block) const {
    return fields_ + block * (FIRST_CHANNEL + channels());
  }
};

// One vector per channel, padded to whole groups of four: in registers where the count is known.
template <int CHANNELS>
struct PerChannel {
  Lanes values[(CHANNELS + 3) / 4 * 4];
  MATH explicit PerChannel(int) {}
};

template <>
struct PerChannel<0> {
  std::vector<Lanes> values;
  explicit PerChannel(int channels) : values((channels + 3) / 4 * 4) {}
};

// Calls `run` with the constant that Blocks takes.
template <class Run>
void with_channels(const BlendArguments& args, Run run) {
  if (args.feature_count == 3 && !args.with_depth) return run(std::integral_constant<int, 3>());
  if (args.feature_count == 3) return run(std::integral_constant<int, 4>());
  run(std::integral_constant<int, 0>());
}

template <int CHANNELS>
MATH void broadcast_features(const BlendArguments& args, size_t splat, PerChannel<CHANNELS>& to) {
  const int count = CHANNELS ? 3 : args.feature_count;
  for (int c = 0; c < count; ++c) to.values[c] = args.features[splat * count + c];
  if constexpr (CHANNELS != 3) {
    if (CHANNELS || args.with_depth)
      to.values[count] = args.splats[splat * SPLAT_FLOATS + SPLAT_DEPTH];
  }
}

// Setting a splat up costs as much as blending it into a few blocks, so it is done in lanes.
constexpr int STAGE_SIZE = 32;

struct Stage {
  uint32_t splats[STAGE_SIZE];
  float fields[6][STAGE_SIZE];

  // Stages `splat_at_index(0)` ... and calls `visit(first, footprints)` for each vector of them.
  template <class SplatAt, class Visit>
  MATH void fill(const BlendArguments& args, const Tile& tile, int count, SplatAt splat_at_index,
                 Visit visit) {
    for (int first = 0; first < count; first += LANES) {
      for (int i = first; i < first + LANES; ++i)
        splats[i] = splat_at_index(std::min(i, count - 1));
      Lanes values[SPLAT_FLOATS];
      gather_rows<SPLAT_FLOATS>(
          [&](int lane) { return args.splats + size_t(splats[first + lane]) * SPLAT_FLOATS; },
          values);
      const Footprint<Lanes> footprint = footprint_of(splat_at(values));
      const LocalFootprint<Lanes> f = relative_to(footprint, tile.left, tile.top);
      const Lanes local[] = {f.s_per_x, f.s_per_y,     f.s_at_origin,
                             f.t_per_y, f.t_at_origin, f.log_opacity};
      for (int i = 0; i < 6; ++i) local[i].store(fields[i] + first);
      visit(first, footprint);
    }
  }

  MATH LocalFootprint<Lanes> broadcast(int i) const {
    return {fields[0][i], fields[1][i], fields[2][i], fields[3][i], fields[4][i], fields[5][i]};
  }
};

MATH void prefetch_splat(const BlendArguments& args, size_t splat) {
  __builtin_prefetch(args.splats + splat * SPLAT_FLOATS);
  __builtin_prefetch(args.features + splat * args.feature_count);
  asm volatile("");  // GCC drops a loop that does nothing but prefetch
}
