// The matrix product at the heart of direct and Winograd convolutions, held in registers.
#pragma once
#include "layer.h"

// How many pixels fill the registers, with this many vectors of channels for each.
constexpr int pixels_for(int vectors) { return REGISTERS == 32 || vectors == 1 ? 8 : 12 / vectors; }

// A panel's rows have `vectors`. In one that is folded, each channel has adjacent lanes for `fold`
// of the input's channels: so few channels still fill several vectors, which share each load.
template <int V, int F> struct PanelShape {
  static constexpr int VECTORS = V, FOLD = least(F, LANES);
};

// Calls `pick` with the layer's shape, which is one of those in convolution.py.
template <class Pick> INLINE auto for_panels(const Layer &layer, Pick pick) {
  if (layer.fold == 8) return pick(PanelShape<1, 8>());
  if (layer.fold == 4)
    return layer.vectors == 1 ? pick(PanelShape<1, 4>()) : pick(PanelShape<2, 4>());
  if (layer.fold == 2)
    return layer.vectors == 2 ? pick(PanelShape<2, 2>()) : pick(PanelShape<3, 2>());
  if (layer.vectors == 1) return pick(PanelShape<1, 1>());
  return layer.vectors == 2 ? pick(PanelShape<2, 1>()) : pick(PanelShape<3, 1>());
}

INLINE i64 panel_channels(const Layer &layer) { return layer.vectors * LANES / layer.fold; }

// The vectors that hold a panel's channels once they are unfolded.
constexpr int made_of(int vectors, int fold) { return (vectors + fold - 1) / fold; }

// Adds up the lanes of each channel.
template <int FOLD, int VECTORS, int PIXELS> INLINE void unfold(vec (&sums)[VECTORS][PIXELS]) {
  UNROLLED for (int done = 1; done < FOLD; done *= 2) {
    const int left = made_of(VECTORS, done);
    UNROLLED for (int p = 0; p < PIXELS; p++)
      UNROLLED for (int v = 0; v < left; v += 2)
        sums[v / 2][p] = pair_sums(sums[v][p], sums[least(v + 1, left - 1)][p]);
  }
}

// Memory that a product asks for while it multiplies, `pace` bytes further at each of its steps.
struct Foresight {
  const char *at;
  i64 pace;
};

INLINE Foresight over(const float *first, i64 floats, i64 steps) {
  return {(const char *)first, least((4 * floats + steps - 1) / steps, 64)};
}

// Adds FOLD floats at `k` of each pixel, times a row of a panel, to `sums`. Moves `weights` on.
template <int FOLD, int VECTORS, int PIXELS>
INLINE void multiply_row(vec (&sums)[VECTORS][PIXELS], const float *const (&pixels)[PIXELS], i64 k,
                         const float *&weights) {
  vec row[VECTORS];
  UNROLLED for (int v = 0; v < VECTORS; v++) row[v] = load(weights + v * LANES);
  weights += VECTORS * LANES;
  UNROLLED for (int p = 0; p < PIXELS; p++) {
    const vec x = repeat<FOLD>(pixels[p] + k);
    UNROLLED for (int v = 0; v < VECTORS; v++) sums[v][p] += x * row[v];
  }
}

// The same for `depth` floats from `first` on.
template <int FOLD, int VECTORS, int PIXELS, class... Ahead>
INLINE void multiply(vec (&sums)[VECTORS][PIXELS], const float *const (&pixels)[PIXELS], i64 first,
                     i64 depth, const float *&weights, Ahead &...ahead) {
  _Pragma("GCC unroll 2") for (i64 k = first; k < first + depth; k += FOLD) {
    if constexpr (VECTORS > 1) { // with one vector, every FMA has a load already
      __builtin_prefetch(weights + 256);
      ((__builtin_prefetch(ahead.at, 0, 2), ahead.at += ahead.pace), ...);
    }
    multiply_row<FOLD>(sums, pixels, k, weights);
  }
}
