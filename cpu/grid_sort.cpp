// The grid sort. A cell's keys lie in the lanes for the blur, and quartets do for the moves.
#include "math/grid_sort.h"

#include "export.h"
#include "threads.h"

namespace {

template <class Visit>
void parallel_items(size_t count, Visit visit) {
  parallel_batches(count, [&](RowBatch batch) {
    for (size_t i = batch.first; i < batch.first + batch.size; ++i) visit(i);
  });
}

// Fills `table` [N, GRID_KEYS] with `value(x, y, load)`.
template <class Value>
void fill_cells(const NeighbourhoodArguments& args, float* table, Value value) {
  parallel_for((args.count + args.width - 1) / args.width, [&](int y) __attribute__((flatten)) {
    for (int x = 0; x < lesser(args.width, args.count - y * args.width); ++x) {
      for (int key = 0; key < GRID_KEYS; key += LANES) {
        const auto load = [key](const float* from, size_t row) {
          return Lanes::load(from + row * GRID_KEYS + key);
        };
        value(x, y, load).store(table + (size_t(y) * args.width + x) * GRID_KEYS + key);
      }
    }
  });
}

// Rearranges up to LANES quartets, whose cells are listed one after another.
MATH void rearrange_batch(const RearrangeArguments& args, const int* cells, int count) {
  float sums[LANES][16] = {};
  for (int lane = 0; lane < count; ++lane) {
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const float* target = args.targets + size_t(cells[4 * lane + i]) * GRID_KEYS;
      Lanes parts[4] = {0.f, 0.f, 0.f, 0.f};
      UNROLL
      for (int j = 0; j < 4; ++j) {
        const float* keys = args.keys + size_t(args.order[cells[4 * lane + j]]) * GRID_KEYS;
        UNROLL
        for (int key = 0; key < GRID_KEYS; key += LANES)
          parts[j] = multiply_add(Lanes::load(target + key), Lanes::load(keys + key), parts[j]);
      }
      store_quad(sums[lane] + 4 * i, sum_lanes(parts[0], parts[1], parts[2], parts[3]));
    }
  }
  Lanes products[4][4];
  UNROLL
  for (int i = 0; i < 4; ++i)
    gather_rows<4>([&](int lane) { return sums[lane] + 4 * i; }, products[i]);
  const IntVector best = to_integers(best_arrangement(products));
  for (int lane = 0; lane < count; ++lane) arrange(args.order, cells + 4 * lane, best[lane]);
}

}  // namespace

void code_patches(const PatchArguments& args) {
  parallel_items(size_t(1) << args.level, [&](size_t p) { args.widest[p] = widest_key(args, p); });
  parallel_items(args.count, [&](size_t i) {
    const long long patch = patch_of(args, i);
    unsigned bits;
    std::memcpy(&bits, args.keys + args.order[i] * args.width + args.widest[patch], sizeof bits);
    args.codes[i] = patch_code(patch, bits);
  });
}

void mean_neighbourhoods(const NeighbourhoodArguments& args) {
  fill_cells(args, args.sums,
             [&](int x, int y, auto load) { return sum_along_row<Lanes>(args, x, y, load); });
  fill_cells(args, args.means,
             [&](int x, int y, auto load) { return neighbourhood_mean<Lanes>(args, x, y, load); });
}

void rearrange_quartets(const RearrangeArguments& args) {
  parallel_for(args.block_count / args.blocks_across, [&](int band) __attribute__((flatten)) {
    int cells[4 * LANES], count = 0;
    for (int block = band * args.blocks_across; block < (band + 1) * args.blocks_across; ++block) {
      const int x = block_x(args, block), y = block_y(args, block);
      for (int quartet = 0; quartet < args.side * args.side / 4; ++quartet) {
        count += find_quartet(args, x, y, quartet, cells + 4 * count);
        if (count == LANES) rearrange_batch(args, cells, count), count = 0;
      }
    }
    rearrange_batch(args, cells, count);
  });
}

EXPORT_KERNEL(code_patches);
EXPORT_KERNEL(mean_neighbourhoods);
EXPORT_KERNEL(rearrange_quartets);
