// The input of windows and tiles, read row by row where it lies. A task's box seldom lies in one
// piece, since the rows that a step keeps have their own, but its rows mostly do.
#pragma once
#include "gather.h"

struct Line {
  const float *data;
  i64 pixel;
};

// Whether the windows of a task read a row, counted along an axis from the first that they cover.
INLINE bool is_read(const Task &task, Axis a, i64 row) {
  const Layer &layer = task.layer;
  const i64 reach = (task.box.size[a] - 1) * layer.stride[a];
  return layer.kind == WINOGRAD || layer.dilation[a] == 1 || row % layer.dilation[a] <= reach;
}

// Each row of a box, as [D][H], where `locate` finds it. Those between far taps are left out.
static const Line *locate_lines(Task &task, const Operand &operand, const Box &box, i64 unit,
                                float padding) {
  Line *lines = task.take<Line>(box.size[D] * box.size[H]), *line = lines;
  Box row = box;
  row.size[D] = row.size[H] = 1;
  for (row.at[D] = box.at[D]; row.at[D] < box.at[D] + box.size[D]; row.at[D]++)
    for (row.at[H] = box.at[H]; row.at[H] < box.at[H] + box.size[H]; row.at[H]++, line++) {
      if (!is_read(task, D, row.at[D] - box.at[D]) || !is_read(task, H, row.at[H] - box.at[H]))
        continue;
      const View view = locate(task, operand, row, unit, padding);
      *line = {view.data, view.step[W]};
    }
  return lines;
}

// Adjacent channels, with their rows as [D][H].
struct Band {
  i64 channel, count;
  const Line *rows;
};

struct Bands {
  const Band *first, *last;

  const Band *begin() const { return first; }
  const Band *end() const { return last; }
};

// A box is cut into bands where pieces meet between two vectors of channels, if it `may_cut`.
static Bands locate_rows(Task &task, const Operand &operand, const Box &box, bool may_cut) {
  Band *bands = task.take<Band>(box.size[C] / LANES + 1), *band = bands;
  for (i64 channel = 0; channel < box.size[C]; channel += band++->count) {
    i64 end = box.size[C];
    for (const Piece *piece = operand.pieces; piece < operand.pieces + operand.count; piece++)
      if (may_cut && piece->at[C] > channel && piece->at[C] % LANES == 0)
        end = least(end, piece->at[C]);
    Box part = box;
    part.at[C] = channel, part.size[C] = end - channel;
    *band = {channel, end - channel, locate_lines(task, operand, part, 1, 0)};
  }
  return {bands, band};
}

// The columns of a box that lie in the piece which has most of them, counted from its first.
static void widest_piece(const Operand &operand, const Box &box, i64 &first, i64 &end) {
  first = end = 0;
  Box part;
  for (i64 i = 0; i < operand.count; i++)
    if (overlap(operand.pieces[i], box, part) && part.size[W] > end - first)
      first = part.at[W] - box.at[W], end = first + part.size[W];
}

// One tile: `tall` rows of `wide` pixels, from a `row` and a `column` of the bands on. They lie
// `down` and `across` apart. A group's channels start `skip` further on.
struct Patch {
  Bands bands;
  i64 row, column, down, across, tall, wide, skip;

  __attribute__((always_inline)) Line line(const Band &band, i64 y) const {
    const Line &whole = band.rows[row + y * down];
    return {whole.data + column * whole.pixel + skip, across * whole.pixel};
  }
};
