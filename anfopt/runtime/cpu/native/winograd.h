// Winograd's minimal filtering for three taps: F(4, 3) along W, and F(4, 3), F(2, 3) or nothing
// along H. Taps along D are summed as in a direct convolution. Weights are transformed once, and
// laid out as [panel][point][tap along D][input channel][channel of the panel]. The tiles that the
// guard refuses are made by the direct kernel.
#pragma once
#include "direct.h"
#include "gather.h"
#include "guard.h"
#include "prefetch.h"
#include "product.h"

// F(4, 3) interpolates at 0, +-A, +-B and infinity, which rounds less than +-1 and +-2 do.
const float A = 0.625f, B = 1.5f, AA = A * A, BB = B * B;

constexpr int points_for(int outputs) { return outputs == 1 ? 1 : outputs + 2; }

INLINE void to_points(const vec (&d)[1], vec (&t)[1]) { t[0] = d[0]; }

INLINE void to_points(const vec (&d)[4], vec (&t)[4]) {
  t[0] = d[0] - d[2], t[1] = d[1] + d[2], t[2] = d[2] - d[1], t[3] = d[3] - d[1];
}

INLINE void to_points(const vec (&d)[6], vec (&t)[6]) {
  vec even = d[4] - BB * d[2], odd = d[3] - BB * d[1];
  t[1] = even + A * odd, t[2] = even - A * odd;
  even = d[4] - AA * d[2], odd = d[3] - AA * d[1];
  t[3] = even + B * odd, t[4] = even - B * odd;
  t[0] = d[4] - (AA + BB) * d[2] + AA * BB * d[0];
  t[5] = d[5] - (AA + BB) * d[3] + AA * BB * d[1];
}

INLINE void from_points(const vec (&m)[1], vec (&y)[1]) { y[0] = m[0]; }

INLINE void from_points(const vec (&m)[4], vec (&y)[2]) {
  y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] + m[3];
}

INLINE void from_points(const vec (&m)[6], vec (&y)[4]) {
  vec near_sum = m[1] + m[2], near = m[1] - m[2], far_sum = m[3] + m[4], far = m[3] - m[4];
  y[0] = m[0] + near_sum + far_sum;
  y[1] = A * near + B * far;
  y[2] = AA * near_sum + BB * far_sum;
  y[3] = m[5] + AA * A * near + BB * B * far;
}

// All channels of one tile of the input, written to points that lie `apart`. Returns whether the
// tile passes the guard's quick test.
template <int ROWS, int TALL = points_for(ROWS)>
static __attribute__((noinline)) bool transform_input(const float *tile, i64 row, i64 pixel,
                                                      i64 channels, const float *gains,
                                                      float *points, i64 apart) {
  Energies energies;
  for (i64 c = 0; c < channels; c += LANES) {
    vec across[TALL][6], squares[2] = {};
    const float *from = tile + c;
    _Pragma("GCC unroll 1") for (int y = 0; y < TALL; y++, from += row) {
      vec d[6];
      UNROLLED for (int x = 0; x < 6; x++) d[x] = load(from + x * pixel);
      UNROLLED for (int x = 0; x < 6; x++) squares[x % 2] += d[x] * d[x];
      to_points(d, across[y]);
    }
    const vec gain = load(gains + c);
    energies.tile += (squares[0] + squares[1]) * gain;
    UNROLLED for (int i = 0; i < 4; i++) {
      const vec d = load(tile + c + (TALL - 1 + i / 2) / 2 * row + (2 + i % 2) * pixel);
      energies.centre[i] += d * d * gain;
    }
    float *to = points + c;
    _Pragma("GCC unroll 1") for (int x = 0; x < 6; x++, to += TALL * apart) {
      vec d[TALL], t[TALL];
      UNROLLED for (int y = 0; y < TALL; y++) d[y] = across[y][x];
      to_points(d, t);
      UNROLLED for (int y = 0; y < TALL; y++) store(to + y * apart, t[y]);
    }
  }
  return energies.is_even();
}

// One panel's products at every point of `tiles` tiles, as [tile][point][channel of the panel].
template <int VECTORS, int PIXELS = pixels_for(VECTORS)>
static __attribute__((noinline)) void
multiply_points(const Layer &layer, const float *panel, const float *input, i64 points, i64 apart,
                i64 tiles, i64 lanes, float *products, i64 tile_apart, Prefetcher &ahead) {
  const i64 width = VECTORS * LANES, taps = layer.kernel[D], depth = layer.depth;
  const i64 tap_apart = layer.dilation[D] * points * apart;
  for (i64 point = 0; point < points; point++, panel += taps * depth * width)
    for (i64 first = 0; first < tiles; first += PIXELS) {
      ahead.advance();
      const float *weights = panel, *pixels[PIXELS];
      vec sums[VECTORS][PIXELS] = {};
      UNROLLED for (int p = 0; p < PIXELS; p++) pixels[p] =
          input + point * apart + (first + p) * lanes;
      for (i64 tap = 0; tap < taps; tap++) multiply(sums, pixels, tap * tap_apart, depth, weights);
      float *to = products + first * tile_apart + point * width;
      UNROLLED for (int p = 0; p < PIXELS; p++, to += tile_apart)
          UNROLLED for (int v = 0; v < VECTORS; v++) store(to + v * LANES, sums[v][p]);
    }
}

// One vector of channels of one tile, of which `rows` and `columns` lie in the result.
template <int ROWS, int TALL = points_for(ROWS)>
INLINE void transform_output(const Layer &layer, const float *products, i64 width, i64 lane,
                             const float *added, const i64 *added_step, float *result,
                             const i64 *result_step, i64 rows, i64 columns, i64 count) {
  vec down[6][ROWS];
  _Pragma("GCC unroll 1") for (int x = 0; x < 6; x++, products += TALL * width) {
    vec m[TALL];
    UNROLLED for (int y = 0; y < TALL; y++) m[y] = load(products + y * width);
    from_points(m, down[x]);
  }
  const vec bias = load(layer.bias + lane);
  i64 added_at[4], result_at[4];
  UNROLLED for (int x = 0; x < 4; x++) {
    const i64 column = least(x, columns - 1);
    added_at[x] = column * added_step[W], result_at[x] = column * result_step[W];
  }
  for (i64 y = 0; y < rows; y++, result += result_step[H], added += added ? added_step[H] : 0) {
    vec m[6], sums[4];
    UNROLLED for (int x = 0; x < 6; x++) m[x] = down[x][y];
    from_points(m, sums);
    UNROLLED for (int x = 0; x < 4; x++) sums[x] += bias;
    finish(sums, layer, {lane, count, added, added_at, result, result_at});
  }
}

template <int ROWS> static void winograd(Task &task) {
  const Layer &layer = task.layer;
  const i64 *size = task.box.size;
  Box tiled = task.box;
  tiled.size[H] = round_up(size[H], ROWS), tiled.size[W] = round_up(size[W], 4);
  View input = locate_input(task, tiled, LANES), added = locate_residual(task);
  View result = locate_result(task);

  const i64 points = 6 * points_for(ROWS), lanes = round_up(layer.depth, LANES);
  const i64 tiles = tiled.size[H] / ROWS * tiled.size[W] / 4, width = layer.vectors * LANES;
  const i64 padded = round_up(tiles, pixels_for(layer.vectors));
  // An odd number of cache lines apart, points and tiles spread over all of the cache's sets.
  const i64 apart = round_up(padded * lanes, 32) + 16,
            tile_apart = round_up(points * width, 32) + 16;
  const i64 reach = (layer.kernel[D] - 1) * layer.dilation[D], slices = size[D] + reach;
  float *transformed = task.take<float>(slices * points * apart);
  float *products = task.take<float>(padded * tile_apart);
  bool *refused = task.take<bool>(size[D] * tiles), any_refused = false; // as [D][tile]
  memset(refused, 0, size[D] * tiles);
  for (i64 z = 0; z < slices; z++) {
    float *to = transformed + z * points * apart;
    for (i64 y = 0, tile = 0; y < size[H]; y += ROWS)
      for (i64 x = 0; x < size[W]; x += 4, to += lanes, tile++) {
        const float *from = address(input, {0, z, y, x, 0});
        const i64 row = input.step[H], pixel = input.step[W];
        if (transform_input<ROWS>(from, row, pixel, lanes, layer.gains, to, apart) ||
            is_safe(from, row, pixel, points_for(ROWS), lanes, layer.gains,
                    least(ROWS, size[H] - y), least(4, size[W] - x)))
          continue;
        for (i64 reader = z; reader >= most(z - reach, 0); reader -= layer.dilation[D])
          if (reader < size[D]) any_refused = refused[reader * tiles + tile] = true;
      }
    for (i64 point = 0; point < points && tiles < padded; point++)
      fill(to + point * apart, (padded - tiles) * lanes, 0);
  }

  Prefetcher ahead;
  for (i64 z = 0; z < size[D]; z++)
    for (i64 y = 0; y < size[H]; y++) {
      ahead.add(address(result, {0, z, y, 0, 0}), size[W] * result.step[W]);
      if (added.data) ahead.add(address(added, {0, z, y, 0, 0}), size[W] * added.step[W]);
    }
  if (task.next.size[W]) ahead.add(layer.input, task.tensors, under_windows(layer, task.next));
  ahead.spread_over((task.last - task.first) * size[D] * points * padded /
                    pixels_for(layer.vectors));
  auto multiply_all = layer.vectors == 1   ? multiply_points<1>
                      : layer.vectors == 2 ? multiply_points<2>
                                           : multiply_points<3>;
  for (i64 i = task.first; i < task.last; i++)
    for (i64 z = 0; z < size[D]; z++) {
      const Panel &panel = layer.panels[i];
      multiply_all(layer, layer.weights + i * width * points * layer.kernel[D] * layer.depth,
                   transformed + z * points * apart, points, apart, tiles, lanes, products,
                   tile_apart, ahead);
      const float *tile = products;
      const bool *skip = refused + z * tiles;
      for (i64 y = 0; y < size[H]; y += ROWS)
        for (i64 x = 0; x < size[W]; x += 4, tile += tile_apart, skip++)
          for (i64 c = 0; c < panel.count && !*skip; c += LANES) {
            const i64 at[AXES] = {0, z, y, x, panel.channel + c};
            transform_output<ROWS>(layer, tile + c, width, i * width + c,
                                   added.data ? address(added, at) : nullptr, added.step,
                                   address(result, at), result.step, least(ROWS, size[H] - y),
                                   least(4, size[W] - x), panel.count - c);
          }
    }
  if (any_refused) convolve(task, input, added, layer.direct_weights, {refused, ROWS, 4});
}
