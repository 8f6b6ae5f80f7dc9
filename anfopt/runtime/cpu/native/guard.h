// Tells which tiles Winograd may make. Its transforms mix all pixels of a tile, so each output is
// rounded as coarsely as the largest of them, a window of zeros gets noise, and a NaN fills the
// tile. That is harmless only if no window is far weaker than its tile.
//
// Strength is measured as energy: the sum of squares, each channel's times its gain, which is how
// much the weights make of that channel.
#pragma once
#include "layer.h"

// A tile may hold this many times the energy of its weakest window. An even one holds four times.
const float MOST_CONTRAST = 1024;

// The quick test, which most tiles pass. Every window holds one of the pixels at the tile's centre,
// so it is enough that each of those is strong. Energies are kept lane by lane.
struct Energies {
  vec tile = {}, centre[4] = {};

  // A NaN fails this, and so does a square that overflowed or was lost below the smallest float.
  bool is_even() const {
    vec spare[4];
    UNROLLED for (int i = 0; i < 4; i++) spare[i] = MOST_CONTRAST * centre[i] - tile;
    const ivec enough = totals(spare[0], spare[1], spare[2], spare[3]) > 1e-30f;
    i64 halves[2];
    memcpy(halves, &enough, sizeof halves);
    return (halves[0] & halves[1]) == -1;
  }
};

// The largest magnitude in a tile of six columns, or a NaN if it holds one.
static float largest_in(const float *tile, i64 row, i64 pixel, int tall, i64 channels) {
  ivec lanes = {}; // magnitudes are ordered as their bits are, with NaNs last
  for (int y = 0; y < tall; y++)
    for (i64 c = 0; c < channels; c += LANES) UNROLLED for (int x = 0; x < 6; x++) {
        const ivec bits = (ivec)load(tile + y * row + x * pixel + c) & INT32_MAX;
        lanes = bits > lanes ? bits : lanes;
      }
  int32_t bits = 0;
  for (int i = 0; i < LANES; i++) bits = lanes[i] > bits ? lanes[i] : bits;
  float largest;
  memcpy(&largest, &bits, sizeof largest);
  return largest;
}

// The full test, over the `rows` and `columns` of windows that lie in the result.
static __attribute__((noinline)) bool is_safe(const float *tile, i64 row, i64 pixel, int tall,
                                              i64 channels, const float *gains, i64 rows,
                                              i64 columns) {
  const float largest = largest_in(tile, row, pixel, tall, channels);
  if (largest == 0) return true;
  if (!(largest > 1e-30f && largest < 1e19f)) return false; // the transforms would leave the range
  const float unit = 1 / largest;
  vec across[6], whole = {}; // for each row, the energy under each of its four windows
  for (int y = 0; y < tall; y++) {
    vec e[6] = {};
    for (i64 c = 0; c < channels; c += LANES) UNROLLED for (int x = 0; x < 6; x++) {
        const vec d = load(tile + y * row + x * pixel + c) * unit;
        e[x] += d * d * load(gains + c);
      }
    const vec first = e[0] + e[1] + e[2], last = e[3] + e[4] + e[5];
    across[y] = totals(first, e[1] + e[2] + e[3], e[2] + e[3] + e[4], last);
    whole += across[y];
  }
  for (i64 y = 0; y < rows; y++) {
    const vec windows = tall == 1 ? across[0] : across[y] + across[y + 1] + across[y + 2];
    for (i64 x = 0; x < columns; x++)
      if (MOST_CONTRAST * windows[x] < whole[0] + whole[3]) return false;
  }
  return true;
}
