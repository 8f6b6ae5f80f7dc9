// The matrix product at the heart of direct and Winograd convolutions, held in registers.
#pragma once
#include "layer.h"

// How many pixels fill the registers, with this many vectors of channels for each.
constexpr int pixels_for(int vectors) { return REGISTERS == 32 || vectors == 1 ? 8 : 12 / vectors; }

// Memory that a product asks for while it multiplies, `pace` bytes further at each of its steps.
struct Foresight {
  const char *at;
  i64 pace;
};

INLINE Foresight over(const float *first, i64 floats, i64 steps) {
  return {(const char *)first, least((4 * floats + steps - 1) / steps, 64)};
}

// Adds `depth` floats from each pixel, times the rows of a panel, to `sums`. Moves `weights` on.
// In a row that is folded, each channel has adjacent lanes for FOLD of the floats.
template <int FOLD, int VECTORS, int PIXELS, class... Ahead>
INLINE void multiply(vec (&sums)[VECTORS][PIXELS], const float *const (&pixels)[PIXELS], i64 first,
                     i64 depth, const float *&weights, Ahead &...ahead) {
  _Pragma("GCC unroll 2") for (i64 k = first; k < first + depth; k += FOLD) {
    vec row[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) row[v] = load(weights + v * LANES);
    if constexpr (VECTORS > 1) { // with one vector, every FMA has a load already
      __builtin_prefetch(weights + 256);
      ((__builtin_prefetch(ahead.at, 0, 2), ahead.at += ahead.pace), ...);
    }
    weights += VECTORS * LANES;
    UNROLLED for (int p = 0; p < PIXELS; p++) {
      vec x = repeat<FOLD>(pixels[p] + k);
      UNROLLED for (int v = 0; v < VECTORS; v++) sums[v][p] += x * row[v];
    }
  }
}
