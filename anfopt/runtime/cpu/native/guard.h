// Tells which tiles Winograd may make. Its transforms mix all pixels of a tile, so each output is
// rounded as coarsely as the largest of them, a window of zeros gets noise, and a NaN fills the
// tile. That is harmless only if no window is far weaker than its tile.
//
// Strength is measured as energy: the sum of squares, each channel's times its gain, which is how
// much the weights make of that channel.
#pragma once
#include "patches.h"

// A tile may hold this many times the energy of its weakest window. An even one holds four times.
const float MOST_CONTRAST = 1024;

struct Pixel {
  int y, x;
};

// Every window holds one of these four pixels of its tile: for three taps those at the centre, and
// for two the odd ones. Every chunk of a longer filter starts at one of the first four.
constexpr Pixel shared_pixel(int tall, int wide, int i) {
  if (wide == 5) return {1 + i / 2 * 2, 1 + i % 2 * 2};
  return wide == 6 ? Pixel{(tall - 1 + i / 2) / 2, 2 + i % 2} : Pixel{0, i};
}

// The quick test, which most tiles pass: it is enough that each of the `shared` pixels is strong.
// Energies are kept lane by lane.
struct Energies {
  vec tile = {}, shared[4] = {};

  // A NaN fails this, and so does a square that overflowed or was lost below the smallest float.
  __attribute__((always_inline)) bool is_even() const {
    vec spare[4];
    UNROLLED for (int i = 0; i < 4; i++) spare[i] = MOST_CONTRAST * shared[i] - tile;
    const ivec enough = totals(spare[0], spare[1], spare[2], spare[3]) > 1e-30f;
    i64 halves[2];
    memcpy(halves, &enough, sizeof halves);
    return (halves[0] & halves[1]) == -1;
  }
};

// The largest magnitude in a tile, or a NaN if it holds one.
static float largest_in(const Patch &tile) {
  ivec lanes = {}; // magnitudes are ordered as their bits are, with NaNs last
  for (const Band &band : tile.bands)
    for (int y = 0; y < tile.tall; y++) {
      const Line row = tile.line(band, y);
      for (i64 c = 0; c < band.count; c += LANES)
        for (int x = 0; x < tile.wide; x++) {
          const ivec bits =
              (ivec)load_some(row.data + x * row.pixel + c, band.count - c) & INT32_MAX;
          lanes = bits > lanes ? bits : lanes;
        }
    }
  int32_t bits = 0;
  for (int i = 0; i < LANES; i++) bits = lanes[i] > bits ? lanes[i] : bits;
  float largest;
  memcpy(&largest, &bits, sizeof largest);
  return largest;
}

// The full test, over the `rows` and `columns` of windows that lie in the result. A chunk of a long
// filter passes only if all is zero.
NOINLINE bool is_safe(const Patch &tile, const float *gains, i64 rows, i64 columns) {
  const i64 tall = tile.tall;
  const float largest = largest_in(tile);
  if (largest == 0 || tile.wide > 6) return largest == 0;
  if (!(largest > 1e-30f && largest < 1e19f)) return false; // the transforms would leave the range
  const float unit = 1 / largest;
  const i64 taps = tile.wide - 3, down = tall == 1 ? 1 : taps;
  vec across[6], whole = {}; // for each row, the energy under each of its four windows
  for (int y = 0; y < tall; y++) {
    vec e[6] = {};
    for (const Band &band : tile.bands) {
      const Line row = tile.line(band, y);
      for (i64 c = 0; c < band.count; c += LANES)
        for (int x = 0; x < tile.wide; x++) {
          const vec d = load_some(row.data + x * row.pixel + c, band.count - c) * unit;
          e[x] += d * d * load(gains + band.channel + c);
        }
    }
    whole += e[0] + e[1] + e[2] + e[3] + e[4] + e[5];
    UNROLLED for (int x = 0; x < 4; x++) e[x] += taps == 3 ? e[x + 1] + e[x + 2] : e[x + 1];
    across[y] = totals(e[0], e[1], e[2], e[3]);
  }
  const float energy = totals(whole, whole, whole, whole)[0];
  for (i64 y = 0; y < rows; y++) {
    vec windows = {};
    for (i64 tap = 0; tap < down; tap++) windows += across[y + tap];
    for (i64 x = 0; x < columns; x++)
      if (MOST_CONTRAST * windows[x] < energy) return false;
  }
  return true;
}
