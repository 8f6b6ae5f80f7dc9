// The matrix product at the heart of direct and Winograd convolutions, held in registers.
#pragma once
#include "layer.h"

// How many pixels fill the registers, with this many vectors of channels for each.
constexpr int pixels_for(int vectors) { return REGISTERS == 32 || vectors == 1 ? 8 : 12 / vectors; }

// Adds `depth` floats from each pixel, times the rows of a panel, to `sums`. Moves `weights` on.
template <int VECTORS, int PIXELS>
INLINE void multiply(vec (&sums)[VECTORS][PIXELS], const float *const (&pixels)[PIXELS], i64 first,
                     i64 depth, const float *&weights) {
  _Pragma("GCC unroll 2") for (i64 k = first; k < first + depth; k++) {
    vec row[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) row[v] = load(weights + v * LANES);
    if (VECTORS > 1) __builtin_prefetch(weights + 256);
    weights += VECTORS * LANES;
    UNROLLED for (int p = 0; p < PIXELS; p++) {
      vec x = splat(pixels[p][k]);
      UNROLLED for (int v = 0; v < VECTORS; v++) sums[v][p] += x * row[v];
    }
  }
}

// The epilogue, for one vector of channels of several pixels: add, activate and store.
template <int PIXELS>
INLINE void finish(vec (&sums)[PIXELS], const Layer &layer, const float *slopes, const float *added,
                   const i64 *added_at, float *result, const i64 *result_at, i64 count) {
  if (added) UNROLLED for (int p = 0; p < PIXELS; p++) sums[p] += load(added + added_at[p]);
  activate(sums, layer, slopes);
  if (count >= LANES) {
    UNROLLED for (int p = 0; p < PIXELS; p++) store(result + result_at[p], sums[p]);
  } else {
    vec spilled[PIXELS];
    UNROLLED for (int p = 0; p < PIXELS; p++) spilled[p] = sums[p];
    _Pragma("GCC unroll 1") for (int p = 0; p < PIXELS; p++)
        store_some(result + result_at[p], spilled[p], count);
  }
}
