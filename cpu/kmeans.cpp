// Each row's cheapest entry. A task sorts its rows by the groups that they search, so that a
// group's prices are loaded once for several rows. Entries lie in the lanes.
#include "arguments/kmeans.h"

#include <limits>
#include <numeric>
#include <vector>

#include "export.h"
#include "threads.h"

namespace {

constexpr float NO_COST = std::numeric_limits<float>::infinity();
// Twice as many sums as this stay in registers.
constexpr int ROWS_AT_ONCE = LANES == 16 ? 8 : 6;

// For one row, the least cost that each place of a tile has had, and in which tile.
struct alignas(64) Offers {
  float costs[PRICE_TILE];
  float tiles[PRICE_TILE];

  MATH void clear() {
    std::fill_n(costs, PRICE_TILE, NO_COST);
    std::fill_n(tiles, PRICE_TILE, 0.f);
  }

  MATH void take(int place, Lanes cost, float tile) {
    const Lanes before = Lanes::load(costs + place);
    select(cost < before, tile, Lanes::load(tiles + place)).store(tiles + place);
    minimum(cost, before).store(costs + place);
  }

  MATH int index_at(int place) const { return int(tiles[place]) * PRICE_TILE + place; }

  // Bit i is set where place i passes `test`.
  template <class Test>
  MATH uint64_t places_where(Test test) const {
    uint64_t bits = 0;
    UNROLL
    for (int place = 0; place < PRICE_TILE; place += LANES)
      bits |= uint64_t(lane_bits(test(Lanes::load(costs + place)))) << place;
    return bits;
  }

  // The places that fewer than `count` others undercut.
  MATH uint64_t cheapest_places(int count) const {
    uint64_t bits = 0;
    for (int place = 0; place < PRICE_TILE; place += LANES) {
      const Lanes own = Lanes::load(costs + place);
      Lanes cheaper = 0.f;
      UNROLL
      for (int other = 0; other < PRICE_TILE; ++other)
        cheaper = cheaper + keep_if(Lanes(costs[other]) < own, 1.f);
      bits |= uint64_t(lane_bits((cheaper < float(count)) & (own < NO_COST))) << place;
    }
    return bits;
  }
};

MATH void offer_tile(const float* prices, int tile, int width, const float* const* features,
                     Offers* const* offers) {
  for (int place = 0; place < PRICE_TILE; place += 2 * LANES) {
    const float* price = prices + size_t(tile) * (1 + width) * PRICE_TILE + place;
    Lanes low[ROWS_AT_ONCE], high[ROWS_AT_ONCE];
    UNROLL
    for (int i = 0; i < ROWS_AT_ONCE; ++i)
      low[i] = Lanes::load(price), high[i] = Lanes::load(price + LANES);
    for (int d = 0; d < width; ++d) {
      price += PRICE_TILE;
      const Lanes low_price = Lanes::load(price), high_price = Lanes::load(price + LANES);
      UNROLL
      for (int i = 0; i < ROWS_AT_ONCE; ++i) {
        low[i] = multiply_add(features[i][d], low_price, low[i]);
        high[i] = multiply_add(features[i][d], high_price, high[i]);
      }
    }
    UNROLL
    for (int i = 0; i < ROWS_AT_ONCE; ++i) {
      offers[i]->take(place, low[i], float(tile));
      offers[i]->take(place + LANES, high[i], float(tile));
    }
  }
}

// Offers the tiles from `begin` to `end` to some rows. A short batch repeats its last row.
void offer_tiles(const float* prices, int begin, int end, const float* features, int width,
                 const std::vector<int>& rows, Offers* offers) {
  for (size_t first = 0; first < rows.size(); first += ROWS_AT_ONCE) {
    const float* batch_features[ROWS_AT_ONCE];
    Offers* batch_offers[ROWS_AT_ONCE];
    for (int i = 0; i < ROWS_AT_ONCE; ++i) {
      const size_t row = rows[std::min(first + i, rows.size() - 1)];
      batch_features[i] = features + row * width, batch_offers[i] = offers + row;
    }
    for (int tile = begin; tile < end; ++tile)
      offer_tile(prices, tile, width, batch_features, batch_offers);
  }
}

void search_rows(const CheapestArguments& args, size_t first, int count) {
  const float* features = args.features + first * args.width;
  std::vector<Offers> offers(count);
  std::vector<int> all(count);
  std::iota(all.begin(), all.end(), 0);
  for (Offers& each : offers) each.clear();
  const int group_tiles = (args.group_count + PRICE_TILE - 1) / PRICE_TILE;
  offer_tiles(args.group_tiles, 0, group_tiles, features, args.width, all, offers.data());

  std::vector<std::vector<int>> searchers(args.group_count);
  for (int row = 0; row < count; ++row) {
    const int hint = args.hints ? args.hints[first + row] : -1;
    if (hint >= 0) searchers[hint].push_back(row);
    for_each_bit(offers[row].cheapest_places(args.probes), [&](int place) {
      const int group = offers[row].index_at(place);
      if (group != hint) searchers[group].push_back(row);
    });
    offers[row].clear();
  }
  for (int group = 0; group < args.group_count; ++group) {
    offer_tiles(args.tiles, args.group_starts[group], args.group_starts[group + 1], features,
                args.width, searchers[group], offers.data());
  }

  for (int row = 0; row < count; ++row) {
    const Offers& found = offers[row];
    const float least = *std::min_element(found.costs, found.costs + PRICE_TILE);
    int index = std::numeric_limits<int>::max();
    for_each_bit(found.places_where([&](Lanes cost) { return cost == least; }),
                 [&](int place) { index = std::min(index, found.index_at(place)); });
    args.places[first + row] = index, args.costs[first + row] = least;
  }
}

}  // namespace

void find_cheapest(const CheapestArguments& args) {
  parallel_for(row_task_count(args.count), [&](int task) {
    const size_t first = task * ROWS_PER_TASK;
    search_rows(args, first, int(std::min(ROWS_PER_TASK, args.count - first)));
  });
}

EXPORT_KERNEL(find_cheapest);
