// Learning a photo's exposure and local grid, and its lens's vignette, from its cells' mean
// colours.
#pragma once

#include "math/fit_photos.h"

// Log gains below these are more likely the render's fault than the photo's.
constexpr float EXPOSURE_BAR = 0.06f, TONE_BAR = 0.075f;

// A change of exposure: for each channel, a log gain and an offset.
struct ExposureChange {
  float gains[3] = {}, offsets[3] = {};
};

// The mean colours of one cell, and what a change of exposure leaves of their error.
struct CellColors {
  float level[3], error[3];
  // It makes least squares minimise the absolute error. One that `rejects` leaves passers-by out
  // altogether, but needs a fair start.
  float weight;

  MATH CellColors(const float* sums, const ExposureChange& change, bool rejects = false) {
    float size = 0.01f, pixels = LARGEST_FLOAT;
    UNROLL
    for (int c = 0; c < 3; ++c) {
      const float per_pixel = 1.f / (sums[WEIGHTS + c] + 1e-6f);
      const float rendered = sums[RENDERED + c] * per_pixel, target = sums[TARGETS + c] * per_pixel;
      level[c] = 0.5f * (rendered + target);
      error[c] = target - rendered - change.gains[c] * level[c] - change.offsets[c];
      size += fabsf(error[c]), pixels = fminf(pixels, sums[WEIGHTS + c]);
    }
    weight = pixels / (rejects ? 10.f * (size + 0.02f) * (size + 0.02f) : size);
  }
};

// The change that takes the render to the target. False where they have no pixel to compare.
template <class Team>
MATH bool fit_exposure(const FitArguments& args, Team& team, ExposureChange& change) {
  constexpr int REWEIGHTINGS = 3;
  // A blurred render has less contrast, which looks like an offset. So those are held back.
  constexpr float OFFSET_RIDGE = 0.3f;
  const int cells = Cells(args.width, args.height).count();
  for (int round = 0; round < REWEIGHTINGS; ++round) {
    float sums[13] = {};
    float *squares = sums, *levels = sums + 3, *by_gain = sums + 6, *by_offset = sums + 9;
    for (int cell = team.rank; cell < cells; cell += team.size) {
      const CellColors colors(args.sums + cell * CELL_SUMS, change, round > 0);
      UNROLL
      for (int c = 0; c < 3; ++c) {
        const float level = colors.weight * colors.level[c];
        squares[c] += level * colors.level[c], levels[c] += level;
        by_gain[c] += level * colors.error[c], by_offset[c] += colors.weight * colors.error[c];
      }
      sums[12] += colors.weight;
    }
    team.template sum<13>(sums);
    const float weights = sums[12], ones = (1.f + OFFSET_RIDGE) * weights;
    if (!(weights > 1.f)) return false;
    UNROLL
    for (int c = 0; c < 3; ++c) {
      squares[c] += 1e-3f * weights, by_offset[c] -= OFFSET_RIDGE * weights * change.offsets[c];
      const float inverse = 1.f / (squares[c] * ones - levels[c] * levels[c]);
      change.gains[c] += (ones * by_gain[c] - levels[c] * by_offset[c]) * inverse;
      change.offsets[c] += (squares[c] * by_offset[c] - levels[c] * by_gain[c]) * inverse;
    }
  }
  return true;
}

// The changes of N terms of a log gain, each fitted alone to what exposure has left.
// `terms_of(cell, luma, terms, bounds)` gives them at a cell, and upper bounds on their squares
// that keep the changes from overshooting together.
template <int N, class Team, class TermsOf>
MATH void fit_terms(const FitArguments& args, Team& team, const ExposureChange& exposure,
                    TermsOf terms_of, float* changes) {
  const int cells = Cells(args.width, args.height).count();
  float sums[2 * N] = {};
  for (int cell = team.rank; cell < cells; cell += team.size) {
    const CellColors colors(args.sums + cell * CELL_SUMS, exposure);
    const float level = luma_of(colors.level), weight = colors.weight * level;
    float terms[N], bounds[N];
    terms_of(cell, level, terms, bounds);
    UNROLL
    for (int i = 0; i < N; ++i) {
      sums[i] += weight * terms[i] * luma_of(colors.error);
      sums[N + i] += weight * bounds[i] * level;
    }
  }
  team.template sum<2 * N>(sums);
  UNROLL
  for (int i = 0; i < N; ++i) changes[i] = limited(sums[i] / (sums[N + i] + 1e-3f), 0.3f);
}

template <class Team>
MATH void learn_vignette(const FitArguments& args, Team& team, const ExposureChange& exposure,
                         float* values) {
  // A splat file cannot hold a vignette. So about half of a mild one is left to the scene, which
  // then matches the photos in any viewer, and little of a strong one, which would show as stains.
  constexpr float DECAY = 0.3f, STRONG = 0.25f;
  const Cells cells(args.width, args.height);
  const auto terms_of = [&](int cell, float, float* terms, float* bounds) {
    vignette_terms(cells, cells.x(cell), cells.y(cell), terms);
    bounds[0] = terms[0] * terms[0], bounds[1] = terms[1] * terms[1] + 0.01f;
  };
  float wanted[2];
  fit_terms<2>(args, team, exposure, terms_of, wanted);
  if (team.rank != 0) return;
  const float strength = values[0] / STRONG;
  const float kept = 0.99f - fminf(args.rates->caution, 2.f) * DECAY / (1.f + strength * strength);
  wanted[0] += kept * values[0], wanted[1] += kept * values[1];
  move_towards<2>(values, wanted, args.rates->vignette);
}

// One row of the grid's nodes. A scene that keeps some exposure misfits by up to that `slack`.
template <class Team>
MATH void learn_tones(const FitArguments& args, Team& team, const ExposureChange& exposure, int row,
                      float slack, float* values) {
  constexpr int N = 2 * TONE_NODES;
  constexpr float MOST_SLOPE = 0.25f;  // the square of the luma's distance from one half
  const Cells cells(args.width, args.height);
  const auto terms_of = [&](int cell, float luma, float* terms, float* bounds) {
    const float x = cells.x(cell), of_row = node_share(cells.y(cell), row);
    UNROLL
    for (int i = 0; i < TONE_NODES; ++i) {
      const float share = of_row * node_share(x, i);
      terms[2 * i] = share, terms[2 * i + 1] = share * (luma - 0.5f);
      bounds[2 * i] = share, bounds[2 * i + 1] = share * MOST_SLOPE;
    }
  };
  float wanted[N], square = 0.f;
  fit_terms<N>(args, team, exposure, terms_of, wanted);
  if (team.rank != 0) return;
  UNROLL
  for (int i = 0; i < N; ++i) {
    wanted[i] += values[i];
    square += wanted[i] * wanted[i] * (i % 2 ? MOST_SLOPE : 1.f) / TONE_NODES;
  }
  const float kept =
      kept_share(square, args.rates->caution * (TONE_BAR * TONE_BAR + slack * slack));
  UNROLL
  for (int i = 0; i < N; ++i) wanted[i] *= kept;
  move_towards<N>(values, wanted, args.rates->tone);
}

// A photo keeps the gains that were found before training, unless it is further from the render
// than the exposure that follows the viewpoint explains. See scenes/stereo/exposures.py.
template <class Team>
MATH void learn_exposure(const FitArguments& args, Team& team, const ExposureChange& change,
                         const ViewFacts& view) {
  constexpr float OFFSET_DECAY = 0.1f;
  const Corrections& all = args.corrections;
  float squares = 0.f;
  for (int n = team.rank; n < all.photos; n += team.size)
    squares += square_of(all.exposures + 6 * n);
  team.template sum<1>(&squares);
  if (team.rank == 0) {
    float *own = all.exposures + 6 * view.photo, wanted[6];
    UNROLL
    for (int c = 0; c < 3; ++c) {
      wanted[c] = own[c] + limited(change.gains[c], 1.f) - view.stray_gains[c];
      wanted[3 + c] =
          (1.f - OFFSET_DECAY) * own[3 + c] + change.offsets[c] * expf(own[c]) / OFFSET_UNIT;
    }
    // The more the capture's exposures vary, the less reason there is to doubt a small one.
    const float usual = 3.f * EXPOSURE_BAR * EXPOSURE_BAR;
    const float doubt = usual / (usual + squares / all.photos);
    const float bar = usual * doubt * doubt + 3.f * view.gain_slack * view.gain_slack;
    const float kept = kept_share(square_of(wanted), args.rates->caution * bar);
    UNROLL
    for (int i = 0; i < 6; ++i) wanted[i] = kept * wanted[i] + (i < 3 ? view.stray_gains[i] : 0.f);
    move_towards<6>(own, wanted, args.rates->exposure);
  }
  anchor(all.exposures, all.photos, team);
}

// The tasks are the rows of the grid, the vignette and the exposure. `is_own(task)` picks this
// team's: none reads what another writes, so they may run side by side.
template <class Team, class IsOwn>
MATH void learn_colors(const FitArguments& args, Team& team, IsOwn is_own) {
  const Corrections& all = args.corrections;
  const ViewFacts& view = all.views[*args.view];
  const CorrectionRates& rates = *args.rates;
  ExposureChange change;
  if (!(all.exposures || all.vignettes) || !fit_exposure(args, team, change)) return;
  for (int row = 0; all.tones && view.lens >= 0 && rates.tone > 0.f && row < TONE_NODES; ++row) {
    float* nodes = all.tones + TONE_FLOATS * view.photo + 2 * TONE_NODES * row;
    if (is_own(row)) learn_tones(args, team, change, row, view.gain_slack, nodes);
  }
  if (all.vignettes && view.lens >= 0 && rates.vignette > 0.f && is_own(TONE_NODES))
    learn_vignette(args, team, change, all.vignettes + 2 * view.lens);
  if (all.exposures && rates.exposure > 0.f && is_own(TONE_NODES + 1))
    learn_exposure(args, team, change, view);
}
