// Winograd's minimal filtering. Along H, three taps take F(4, 3), F(2, 3) or nothing. Along W they
// take F(4, 3), and longer filters go in chunks of four taps, each F(4, 4) on a later tile. Chunks,
// and taps along D, are summed as in a direct convolution. A tile of a dilated filter takes pixels
// that are as far apart as its taps. Weights are transformed once, and laid out as
// [panel][point][tap along D][chunk][input channel][channel of the panel]. The tiles that the guard
// refuses are made by the direct kernel.
#pragma once
#include "direct.h"
#include "gather.h"
#include "guard.h"
#include "points.h"
#include "prefetch.h"
#include "product.h"

const int COLUMNS = 4; // of a tile of the result

// Where a tile starts in a task's box, and how many of its rows and columns lie in the result.
struct Tile {
  i64 y, x, rows, columns;
};

// The tiles that cover a box. Those that interleave follow each other.
static const Tile *list_tiles(Task &task, const Box &tiled, i64 rows, i64 down, i64 across) {
  Tile *tiles = task.take<Tile>(tiled.size[H] / rows * tiled.size[W] / COLUMNS), *tile = tiles;
  auto inside = [](i64 left, i64 apart, i64 whole) {
    return left > (whole - 1) * apart ? whole : (most(left, 0) + apart - 1) / apart;
  };
  for (i64 top = 0; top < tiled.size[H]; top += rows * down)
    for (i64 y = top; y < top + down; y++)
      for (i64 left = 0; left < tiled.size[W]; left += COLUMNS * across)
        for (i64 x = left; x < left + across; x++)
          *tile++ = {y, x, inside(task.box.size[H] - y, down, rows),
                     inside(task.box.size[W] - x, across, COLUMNS)};
  return tiles;
}

// A tile of one row stays in registers. A taller one does not fit, and unrolled it would only
// spill.
template <int TALL, int WIDE, class Step> INLINE void each_column(Step step) {
  if constexpr (TALL == 1) {
    UNROLLED for (int x = 0; x < WIDE; x++) step(x);
  } else {
    _Pragma("GCC unroll 1") for (int x = 0; x < WIDE; x++) step(x);
  }
}

// All channels of one tile of the input, written to points that lie `apart`. Returns whether the
// tile passes the guard's quick test.
template <int TALL, int WIDE>
NOINLINE bool transform_input(const Patch &tile, const float *gains, float *points, i64 apart) {
  const i64 row = tile.row, pixel = tile.pixel, channels = tile.channels;
  Energies energies;
  auto transform = [&](i64 c, i64 count) __attribute__((always_inline)) {
    vec across[TALL][WIDE], squares[2] = {};
    const float *first = tile.data + c, *from = first;
    _Pragma("GCC unroll 1") for (int y = 0; y < TALL; y++, from += row) {
      vec d[WIDE];
      UNROLLED for (int x = 0; x < WIDE; x++) d[x] = load_some(from + x * pixel, count);
      UNROLLED for (int x = 0; x < WIDE; x++) squares[x % 2] += d[x] * d[x];
      to_points(d, across[y]);
    }
    const vec gain = load(gains + c);
    energies.tile += (squares[0] + squares[1]) * gain;
    UNROLLED for (int i = 0; i < 4; i++) {
      const i64 at = WIDE == 6 ? (TALL - 1 + i / 2) / 2 * row + (2 + i % 2) * pixel : i * pixel;
      const vec d = load_some(first + at, count);
      energies.shared[i] += d * d * gain;
    }
    float *to = points + c;
    each_column<TALL, WIDE>([&](int x) __attribute__((always_inline)) {
      vec d[TALL], t[TALL];
      UNROLLED for (int y = 0; y < TALL; y++) d[y] = across[y][x];
      to_points(d, t);
      UNROLLED for (int y = 0; y < TALL; y++) store(to + y * apart, t[y]);
      to += TALL * apart;
    });
  };
  i64 c = 0;
  for (; c + LANES <= channels && !HAS_MASKS; c += LANES) transform(c, LANES);
  for (; c < channels; c += LANES) transform(c, channels - c);
  return energies.is_even();
}

// A task's transformed input, as [D][point][tile][group][channel], and what one panel makes of a
// slice of its group, as [tile][point][channel of the panel].
struct Points {
  i64 count, tiles, chunks;
  i64 lanes, apart; // floats between the input's tiles, and between its points
  i64 tile_apart;   // floats between the tiles of the products
  float *input, *products;
};

template <int VECTORS, int PIXELS = pixels_for(VECTORS)>
NOINLINE void multiply_points(const Layer &layer, const float *panel, const Points points, i64 z,
                              i64 lane, Prefetcher &ahead) {
  const i64 width = VECTORS * LANES, taps = layer.kernel[D], depth = layer.depth;
  const i64 slice = points.count * points.apart, tap_apart = layer.dilation[D] * slice;
  const i64 chunk_apart = layer.dilation[W] * points.lanes;
  const float *input = points.input + z * slice + lane;
  for (i64 point = 0; point < points.count; point++, panel += taps * points.chunks * depth * width)
    for (i64 first = 0; first < points.tiles; first += PIXELS) {
      ahead.advance();
      const float *weights = panel, *pixels[PIXELS];
      vec sums[VECTORS][PIXELS] = {};
      UNROLLED for (int p = 0; p < PIXELS; p++)
        pixels[p] = input + point * points.apart + (first + p) * points.lanes;
      for (i64 tap = 0; tap < taps; tap++)
        for (i64 chunk = 0; chunk < points.chunks; chunk++)
          multiply<1>(sums, pixels, tap * tap_apart + chunk * chunk_apart, depth, weights);
      float *to = points.products + first * points.tile_apart + point * width;
      UNROLLED for (int p = 0; p < PIXELS; p++, to += points.tile_apart)
        UNROLLED for (int v = 0; v < VECTORS; v++) store(to + v * LANES, sums[v][p]);
    }
}

// One vector of channels of one tile. Its rows lie `added_row` and `result_row` apart.
template <int ROWS, int WIDE, int TALL = points_for(ROWS)>
INLINE void transform_output(const Layer &layer, const float *products, i64 width, i64 rows,
                             Outlet to, i64 added_row, i64 result_row) {
  vec down[WIDE][ROWS];
  each_column<TALL, WIDE>([&](int x) __attribute__((always_inline)) {
    vec m[TALL];
    UNROLLED for (int y = 0; y < TALL; y++) m[y] = load(products + y * width);
    from_points(m, down[x]);
    products += TALL * width;
  });
  const vec bias = load(layer.bias + to.lane);
  for (i64 y = 0; y < (ROWS > 1 ? rows : 1); y++, to.result += result_row, to.added += added_row) {
    vec m[WIDE], sums[COLUMNS];
    UNROLLED for (int x = 0; x < WIDE; x++) m[x] = down[x][y];
    from_points(m, sums);
    UNROLLED for (int x = 0; x < COLUMNS; x++) sums[x] += bias;
    finish(sums, layer, to);
  }
}

// Makes the pixels of the `refused` tiles, which are flagged as [D][tile].
static void convolve_refused(Task &task, const View &input, const View &added, const Tile *tiles,
                             i64 count, const bool *refused) {
  const i64 *size = task.box.size, *apart = task.layer.dilation;
  const i64 pixels = size[D] * size[H] * size[W];
  bool *flags = (bool *)memset(task.take<bool>(pixels), 0, pixels), is_any = false;
  for (i64 z = 0; z < size[D]; z++)
    for (const Tile *tile = tiles; tile < tiles + count; tile++, refused++)
      for (i64 y = 0; y < tile->rows && *refused; y++)
        for (i64 x = 0; x < tile->columns; x++)
          is_any =
              flags[(z * size[H] + tile->y + y * apart[H]) * size[W] + tile->x + x * apart[W]] =
                  true;
  if (is_any) convolve(task, input, added, task.layer.direct_weights, flags);
}

template <int ROWS, int WIDE, int TALL = points_for(ROWS)> NOINLINE void by_tiles(Task &task) {
  const Layer &layer = task.layer;
  const i64 *size = task.box.size, down = ROWS > 1 ? layer.dilation[H] : 1;
  const i64 across = layer.dilation[W], chunks = WIDE == 6 ? 1 : (layer.kernel[W] + 3) / 4;
  Box tiled = task.box;
  tiled.size[H] = round_up(size[H], ROWS * down),
  tiled.size[W] = round_up(size[W], COLUMNS * across);
  Box read = under_windows(layer, tiled);
  const i64 made = tiled.size[H] / ROWS * tiled.size[W] / COLUMNS;
  const i64 later = (chunks - 1) * across; // tiles that only later chunks read, in a single row
  tiled.size[W] += later * COLUMNS, read.size[W] = tiled.size[W] + (WIDE - COLUMNS) * across;
  const View input = locate(task, layer.input, read, 1, 0), added = locate_residual(task);
  const View result = locate_result(task);
  const Tile *tiles = list_tiles(task, tiled, ROWS, down, across);

  const i64 width = layer.vectors * LANES, padded = round_up(made, pixels_for(layer.vectors));
  const i64 reach = (layer.kernel[D] - 1) * layer.dilation[D], slices = size[D] + reach;
  const i64 count = WIDE * TALL, groups = layer.input.size[C] / layer.depth;
  const i64 group_lanes = round_up(layer.depth, LANES), lanes = groups * group_lanes;
  // An odd number of cache lines apart, points and tiles spread over all of the cache's sets.
  const i64 apart = round_up((padded + later) * lanes, 32) + 16;
  const i64 tile_apart = round_up(count * width, 32) + 16;
  float *transformed = task.take<float>(slices * count * apart);
  float *products = task.take<float>(padded * tile_apart);
  const Points points = {count, made, chunks, lanes, apart, tile_apart, transformed, products};
  bool *refused = (bool *)memset(task.take<bool>(size[D] * made), 0, size[D] * made);
  bool any_refused = false;
  for (i64 z = 0; z < slices; z++) {
    float *to = transformed + z * count * apart;
    for (i64 t = 0; t < made + later; t++, to += lanes) {
      bool passes = true; // each group for itself, since the outputs of one read no other
      for (i64 g = 0; g < groups; g++) {
        const Patch patch = {address(input, {0, z, tiles[t].y, tiles[t].x, g * layer.depth}),
                             down * input.step[H],
                             across * input.step[W],
                             TALL,
                             WIDE,
                             layer.depth};
        const float *gains = layer.gains + g * group_lanes;
        passes &= transform_input<TALL, WIDE>(patch, gains, to + g * group_lanes, apart) ||
                  is_safe(patch, gains, tiles[t].rows, tiles[t].columns);
      }
      if (passes) continue;
      for (i64 slice = z; slice >= most(z - reach, 0); slice -= layer.dilation[D])
        for (i64 reader = t; reader >= most(t - later, 0); reader -= across)
          if (slice < size[D] && reader < made) any_refused = refused[slice * made + reader] = true;
    }
    for (i64 point = 0; point < count && made < padded; point++)
      fill(to + point * apart, (padded - made) * lanes, 0);
  }

  Prefetcher ahead;
  for (i64 z = 0; z < size[D]; z++)
    for (i64 y = 0; y < size[H]; y++) {
      ahead.add(address(result, {0, z, y, 0, 0}), size[W] * result.step[W]);
      if (added.data) ahead.add(address(added, {0, z, y, 0, 0}), size[W] * added.step[W]);
    }
  if (task.next.size[W]) ahead.add(task, layer.input, under_windows(layer, task.next));
  ahead.spread_over((task.last - task.first) * size[D] * count * padded /
                    pixels_for(layer.vectors));
  auto multiply_all = layer.vectors == 1   ? multiply_points<1>
                      : layer.vectors == 2 ? multiply_points<2>
                                           : multiply_points<3>;
  const i64 panel_floats = width * count * layer.kernel[D] * chunks * layer.depth;
  for (i64 i = task.first; i < task.last; i++)
    for (i64 z = 0; z < size[D]; z++) {
      const Panel &panel = layer.panels[i];
      const i64 lane = panel.input / layer.depth * group_lanes;
      multiply_all(layer, layer.weights + i * panel_floats, points, z, lane, ahead);
      for (i64 t = 0; t < made; t++) {
        const Tile &tile = tiles[t];
        if (refused[z * made + t] || !tile.rows || !tile.columns) continue;
        i64 added_at[COLUMNS], result_at[COLUMNS];
        UNROLLED for (int x = 0; x < COLUMNS; x++) {
          const i64 column = least(x, tile.columns - 1) * across;
          added_at[x] = column * added.step[W], result_at[x] = column * result.step[W];
        }
        const i64 at[AXES] = {0, z, tile.y, tile.x, panel.channel};
        Outlet to = {i * width, panel.count,         added.data ? address(added, at) : nullptr,
                     added_at,  address(result, at), result_at};
        for (const float *from = products + t * tile_apart; to.count > 0; from += LANES) {
          transform_output<ROWS, WIDE>(layer, from, width, tile.rows, to, down * added.step[H],
                                       down * result.step[H]);
          to.advance();
        }
      }
    }
  if (any_refused) convolve_refused(task, input, added, tiles, made, refused);
}

static void winograd(Task &task) {
  const Layer &layer = task.layer;
  if (layer.kernel[W] > 3) return by_tiles<1, 7>(task);
  (layer.rows == 1 ? by_tiles<1, 6> : layer.rows == 2 ? by_tiles<2, 6> : by_tiles<4, 6>)(task);
}
