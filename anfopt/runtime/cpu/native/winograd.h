// Winograd's minimal filtering. Along H, three taps take F(4, 3), F(2, 3) or nothing. Along W they
// take F(4, 3), and longer filters go in chunks of four taps, each F(4, 4) on a later tile. Chunks,
// and taps along D, are summed as in a direct convolution. Two taps along both, which the phases of
// most transposed convolutions have, take F(4, 2). A tile of a dilated filter takes pixels that are
// as far apart as its taps. Weights are transformed once, and laid out as
// [panel][point][tap along D][chunk][input channel][channel of the panel]. The tiles that the guard
// refuses are made by the direct kernel.
#pragma once
#include "direct.h"
#include "gather.h"
#include "guard.h"
#include "patches.h"
#include "points.h"
#include "prefetch.h"
#include "product.h"

const int COLUMNS = 4; // of a tile of the result

// Where a tile starts in a task's box, and how many of its rows and columns lie in the result.
struct Tile {
  i64 y, x, rows, columns;
};

// A task's tiles, row by row. Those that interleave follow each other. `later` ones, in a single
// row, are only read by later chunks.
struct Tiling {
  Box read;
  i64 down, across, chunks, per_row, made, later;
  const Tile *tiles;
};

static Tiling tiling_of(Task &task, i64 rows, i64 wide) {
  const Layer &layer = task.layer;
  const i64 down = rows > 1 ? layer.dilation[H] : 1, across = layer.dilation[W];
  const i64 chunks = (layer.kernel[W] + 3) / 4, later = (chunks - 1) * across;
  Box tiled = task.box;
  const i64 height = tiled.size[H] = round_up(tiled.size[H], rows * down);
  const i64 width = round_up(tiled.size[W], COLUMNS * across) + later * COLUMNS;
  Box read = under_windows(layer, tiled);
  read.size[W] = width + (wide - COLUMNS) * across;
  const i64 per_row = width / COLUMNS, count = height / rows * per_row;
  Tile *tiles = task.take<Tile>(count), *tile = tiles;
  auto inside = [](i64 left, i64 apart, i64 whole) {
    return left > (whole - 1) * apart ? whole : (most(left, 0) + apart - 1) / apart;
  };
  for (i64 top = 0; top < height; top += rows * down)
    for (i64 y = top; y < top + down; y++)
      for (i64 left = 0; left < width; left += COLUMNS * across)
        for (i64 x = left; x < left + across; x++)
          *tile++ = {y, x, inside(task.box.size[H] - y, down, rows),
                     inside(task.box.size[W] - x, across, COLUMNS)};
  return {read, down, across, chunks, per_row, count - later, later, tiles};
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
  Energies energies;
  for (const Band &band : tile.bands) {
    Line rows[TALL];
    UNROLLED for (int y = 0; y < TALL; y++) rows[y] = tile.line(band, y);
    auto transform = [&](i64 c, i64 count) __attribute__((always_inline)) {
      vec across[TALL][WIDE], squares[2] = {};
      _Pragma("GCC unroll 1") for (int y = 0; y < TALL; y++) {
        vec d[WIDE];
        UNROLLED for (int x = WIDE; x < WIDE + COLUMNS; x++) // of the next tile
          __builtin_prefetch(rows[y].data + c + x * rows[y].pixel);
        UNROLLED for (int x = 0; x < WIDE; x++)
          d[x] = load_some(rows[y].data + c + x * rows[y].pixel, count);
        UNROLLED for (int x = 0; x < WIDE; x++) squares[x % 2] += d[x] * d[x];
        to_points(d, across[y]);
      }
      const vec gain = load(gains + band.channel + c);
      energies.tile += (squares[0] + squares[1]) * gain;
      UNROLLED for (int i = 0; i < 4; i++) {
        const Pixel at = shared_pixel(TALL, WIDE, i);
        const vec d = load_some(rows[at.y].data + c + at.x * rows[at.y].pixel, count);
        energies.shared[i] += d * d * gain;
      }
      float *to = points + band.channel + c;
      each_column<TALL, WIDE>([&](int x) __attribute__((always_inline)) {
        vec d[TALL], t[TALL];
        UNROLLED for (int y = 0; y < TALL; y++) d[y] = across[y][x];
        to_points(d, t);
        UNROLLED for (int y = 0; y < TALL; y++) store(to + y * apart, t[y]);
        to += TALL * apart;
      });
    };
    i64 c = 0;
    for (; c + LANES <= band.count && !HAS_MASKS; c += LANES) transform(c, LANES);
    for (; c < band.count; c += LANES) transform(c, band.count - c);
  }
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

// Transforms the tiles of each row from `first` up to `last`, and flags those as [D][tile] that
// read one which the guard refuses.
template <int TALL, int WIDE>
static void transform_columns(Task task, const Tiling &tiling, const Points &points, i64 first,
                              i64 last, bool *refused) {
  const Layer &layer = task.layer;
  const i64 groups = layer.input.size[C] / layer.depth, group_lanes = points.lanes / groups;
  const i64 reach = (layer.kernel[D] - 1) * layer.dilation[D], made = tiling.made;
  Box read = tiling.read;
  read.at[W] += first * COLUMNS, read.size[W] -= (tiling.per_row - (last - first)) * COLUMNS;
  const Bands bands = locate_rows(task, layer.input, read, groups == 1);
  const Band group = {0, layer.depth, bands.first->rows};
  const Bands each = groups == 1 ? bands : Bands{&group, &group + 1};
  Patch patch = {each, 0, 0, tiling.down, tiling.across, TALL, WIDE, 0};
  for (i64 z = 0; z < read.size[D]; z++)
    for (i64 row = 0; row < made + tiling.later; row += tiling.per_row)
      for (i64 t = row + first; t < row + last; t++) {
        const Tile &tile = tiling.tiles[t];
        float *to = points.input + z * points.count * points.apart + t * points.lanes;
        patch.row = z * read.size[H] + tile.y, patch.column = tile.x - first * COLUMNS;
        bool passes = true; // each group for itself, since the outputs of one read no other
        for (i64 g = 0; g < groups; g++) {
          const float *gains = layer.gains + g * group_lanes;
          patch.skip = g * layer.depth;
          passes &= transform_input<TALL, WIDE>(patch, gains, to + g * group_lanes, points.apart) ||
                    is_safe(patch, gains, tile.rows, tile.columns);
        }
        if (passes) continue;
        for (i64 slice = z; slice >= most(z - reach, 0); slice -= layer.dilation[D])
          for (i64 reader = t; reader >= most(t - tiling.later, 0); reader -= tiling.across)
            if (slice < task.box.size[D] && reader < made) refused[slice * made + reader] = true;
      }
}

// Tiles that meet the padding along W, or another piece, go apart, so that only their input is
// copied.
template <int TALL, int WIDE>
static void transform_tiles(const Task &task, const Tiling &tiling, const Points &points,
                            i64 padded, bool *refused) {
  const i64 across = tiling.across, span = COLUMNS * across;
  i64 first, end;
  widest_piece(task.layer.input, tiling.read, first, end);
  const i64 left = least(round_up(first, span) / COLUMNS, tiling.per_row);
  const i64 right = most((end - (WIDE - COLUMNS) * across) / span * across, left);
  const i64 cuts[] = {0, left, right, tiling.per_row};
  memset(refused, 0, task.box.size[D] * tiling.made);
  for (int i = 0; i < 3; i++)
    if (cuts[i] < cuts[i + 1])
      transform_columns<TALL, WIDE>(task, tiling, points, cuts[i], cuts[i + 1], refused);
  const i64 listed = tiling.made + tiling.later;
  for (i64 point = 0; point < tiling.read.size[D] * points.count && tiling.made < padded; point++)
    fill(points.input + point * points.apart + listed * points.lanes,
         (padded - tiling.made) * points.lanes, 0);
}

// The weights of each point are asked for during the products of the one before.
template <int VECTORS, int FOLD, int PIXELS = pixels_for(VECTORS)>
NOINLINE void multiply_points(const Layer &layer, const float *panel, const Points points, i64 z,
                              i64 lane, Prefetcher &ahead) {
  const int MADE = made_of(VECTORS, FOLD);
  const i64 taps = layer.kernel[D], depth = layer.depth;
  const i64 slice = points.count * points.apart, tap_apart = layer.dilation[D] * slice;
  const i64 chunk_apart = layer.dilation[W] * points.lanes;
  const i64 steps = taps * points.chunks * depth / FOLD, floats = steps * VECTORS * LANES;
  const float *input = points.input + z * slice + lane;
  Foresight coming = over(panel, floats, steps * ((points.tiles + PIXELS - 1) / PIXELS));
  for (i64 point = 0; point < points.count; point++, panel += floats) {
    coming.at = (const char *)(panel + most(floats, 2048));
    for (i64 first = 0; first < points.tiles; first += PIXELS) {
      Foresight other = ahead.next(steps);
      const float *weights = panel, *pixels[PIXELS];
      vec sums[VECTORS][PIXELS] = {};
      UNROLLED for (int p = 0; p < PIXELS; p++)
        pixels[p] = input + point * points.apart + (first + p) * points.lanes;
      for (i64 tap = 0; tap < taps; tap++)
        for (i64 chunk = 0; chunk < points.chunks; chunk++)
          multiply<FOLD>(sums, pixels, tap * tap_apart + chunk * chunk_apart, depth, weights,
                         coming, other);
      unfold<FOLD>(sums);
      float *to = points.products + first * points.tile_apart + point * MADE * LANES;
      UNROLLED for (int p = 0; p < PIXELS; p++, to += points.tile_apart)
        UNROLLED for (int v = 0; v < MADE; v++) store(to + v * LANES, sums[v][p]);
    }
  }
}

// One vector of channels of one tile. Its rows lie `added_row` and `result_row` apart.
template <int ROWS, int TALL, int WIDE>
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
static void convolve_refused(Task &task, const View &added, const Tile *tiles, i64 count,
                             const bool *refused) {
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
  if (is_any) convolve(task, added, task.layer.direct_weights, flags);
}

template <int ROWS, int TALL, int WIDE> NOINLINE void by_tiles(Task &task) {
  const Layer &layer = task.layer;
  const Tiling tiling = tiling_of(task, ROWS, WIDE);
  const Tile *tiles = tiling.tiles;
  const i64 *size = task.box.size, down = tiling.down, across = tiling.across, made = tiling.made;
  const i64 width = made_of(layer.vectors, layer.fold) * LANES, channels = panel_channels(layer);
  const i64 padded = round_up(made, pixels_for(layer.vectors)), count = WIDE * TALL;
  const i64 group_lanes = round_up(layer.depth, LANES);
  const i64 lanes = layer.input.size[C] / layer.depth * group_lanes;
  // An odd number of cache lines apart, points and tiles spread over all of the cache's sets.
  const i64 apart = round_up((padded + tiling.later) * lanes, 32) + 16;
  const i64 tile_apart = round_up(count * width, 32) + 16;
  float *transformed = task.take<float>(tiling.read.size[D] * count * apart);
  float *products = task.take<float>(padded * tile_apart);
  const Points points = {count, made,       tiling.chunks, lanes,
                         apart, tile_apart, transformed,   products};
  bool *refused = task.take<bool>(size[D] * made);
  if (!task.repeats) transform_tiles<TALL, WIDE>(task, tiling, points, padded, refused);
  const View added = locate_residual(task), result = locate_result(task);

  Prefetcher ahead;
  for (i64 z = 0; z < size[D] && !task.repeats; z++)
    for (i64 y = 0; y < size[H]; y++) {
      for (i64 phase = 0; phase < layer.spread[H]; phase++)
        ahead.add(address(result, {0, z, y, 0, 0}) + phase * task.tensors[0].step[H],
                  size[W] * result.step[W]);
      if (added.data) ahead.add(address(added, {0, z, y, 0, 0}), size[W] * added.step[W]);
    }
  if (task.next.size[W] && !task.next_first)
    ahead.add(task, layer.input, under_windows(layer, task.next));
  ahead.spread_over((task.last - task.first) * size[D] * count * padded / pixels_for(layer.vectors),
                    layer.kernel[D] * tiling.chunks * layer.depth / layer.fold);
  const auto multiply_all =
      for_panels(layer, [](auto panel) { return multiply_points<panel.VECTORS, panel.FOLD>; });
  const i64 panel_floats = channels * count * layer.kernel[D] * tiling.chunks * layer.depth;
  for (i64 i = task.first; i < task.last; i++)
    for (i64 z = 0; z < size[D]; z++) {
      const Panel &panel = layer.panels[i];
      const i64 lane = panel.input / layer.depth * group_lanes;
      const i64 phase = phase_of(panel, task.tensors[0].step);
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
        Outlet to = {i * channels,
                     panel.count,
                     added.data ? address(added, at) : nullptr,
                     added_at,
                     address(result, at) + phase,
                     result_at};
        for (const float *from = products + t * tile_apart; to.count > 0; from += LANES) {
          transform_output<ROWS, TALL, WIDE>(layer, from, width, tile.rows, to,
                                             down * added.step[H], down * result.step[H]);
          to.advance();
        }
      }
    }
  if (memchr(refused, true, size[D] * made)) convolve_refused(task, added, tiles, made, refused);
}

static void winograd(Task &task) {
  const Layer &layer = task.layer;
  if (layer.kernel[W] == 2) return by_tiles<4, 5, 5>(task);
  if (layer.kernel[W] > 3) return by_tiles<1, 1, 7>(task);
  if (layer.rows == 1) return by_tiles<1, 1, 6>(task);
  (layer.rows == 2 ? by_tiles<2, 4, 6> : by_tiles<4, 6, 6>)(task);
}
