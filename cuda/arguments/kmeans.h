// Arguments of k-means' search for each row's cheapest entry. An entry costs its base price plus
// the dot product of its prices with the row's features.
#pragma once

// Entries are stored side by side in tiles, [1 + D, PRICE_TILE]: base prices, then prices.
// Spare places have an infinite base price.
constexpr int PRICE_TILE = 32;

// A row is offered the entries of a few groups only. Each place of a tile nominates the cheapest
// group that it holds in any of `group_tiles`, and the `probes` cheapest nominees are searched.
struct CheapestArguments {
  const float* features;     // [N, D]
  const float* tiles;        // the entries, group after group
  const float* group_tiles;  // one entry that stands for each group
  const int* group_starts;   // [G + 1], in tiles
  const int* hints;          // [N]: a group that is searched in any case; or null
  int* places;               // [N]: tile * PRICE_TILE + place; the first, among equals
  float* costs;              // [N]
  int count;
  int width;
  int group_count;
  int probes;
};
