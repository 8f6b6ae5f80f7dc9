// Finds a box of an operand where it lies, or copies it together from its pieces and its padding.
// So no kernel meets a border, and no concatenation or padding is ever made whole.
#pragma once
#include "halves.h"

INLINE float *address(const View &view, const i64 (&at)[AXES]) {
  float *p = view.data;
  for (int a = 0; a < AXES; a++) p += at[a] * view.step[a];
  return p;
}

// From channels that lie `apart`, each with adjacent pixels. The last squares overlap the others.
static void transpose_row(float *to, i64 pixel, const float *from, i64 apart, i64 w, i64 c) {
  for (i64 left = 0; left < w; left += LANES)
    for (i64 first = 0; first < c; first += LANES) {
      const i64 x = least(left, w - LANES), k = least(first, c - LANES);
      vec square[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(from + (k + i) * apart + x);
      transpose(square);
      UNROLLED for (int i = 0; i < LANES; i++) store(to + (x + i) * pixel + k, square[i]);
    }
}

INLINE void copy_each(float *to, i64 to_step, const float *from, i64 step, i64 count) {
  _Pragma("GCC unroll 4") for (; count; count--, to += to_step, from += step) *to = *from;
}

static void copy_row(float *to, i64 pixel, const float *from, const i64 *step, i64 w, i64 c) {
  if (step[C] != 1 && step[W] == 1 && least(w, c) >= LANES)
    return transpose_row(to, pixel, from, step[C], w, c);
  if (pixel == c && step[W] == c && (step[C] == 1 || c == 1)) {
    c *= w, w = 1;
  } else if (c < LANES) { // in parts that stay in the cache until their last channel
    for (i64 first = 0; first < w; first += 64)
      for (i64 k = 0; k < c; k++)
        copy_each(to + first * pixel + k, pixel, from + first * step[W] + k * step[C], step[W],
                  least(w - first, 64));
    return;
  } else if (step[C] != 1) {
    for (i64 x = 0; x < w; x++) copy_each(to + x * pixel, 1, from + x * step[W], step[C], c);
    return;
  }
  if (c < LANES) return copy_each(to, 1, from, 1, c);
  for (i64 x = 0; x < w; x++, to += pixel, from += step[W]) {
    for (i64 k = 0; k < c - LANES; k += LANES) {
      vec v = load(from + k);
      __builtin_prefetch(from + k + 256);
      store(to + k, v);
    }
    store(to + c - LANES, load(from + c - LANES));
  }
}

// The part of `box` that a piece holds, if there is one.
INLINE bool overlap(const Piece &piece, const Box &box, Box &part) {
  for (int a = 0; a < AXES; a++) {
    part.at[a] = most(piece.at[a], box.at[a]);
    part.size[a] = least(piece.at[a] + piece.size[a], box.at[a] + box.size[a]) - part.at[a];
    if (part.size[a] <= 0) return false;
  }
  return true;
}

// How many elements into its tensor a part of a piece starts.
INLINE i64 start_of(const Piece &piece, const View &view, const Box &part) {
  i64 start = 0;
  for (int a = 0; a < AXES; a++)
    start += (part.at[a] - piece.at[a] + piece.start[a]) * view.step[a];
  return start;
}

// Copies what exists of a box of one sample into `to`, whose channels are adjacent.
static void gather(const Task &task, const Operand &operand, const Box &box, const View &to) {
  const i64 type = task.layer.type;
  const auto widen = type == BFLOAT16 ? widen_row<BFLOAT16> : widen_row<FLOAT16>;
  Box part;
  for (i64 i = 0; i < operand.count; i++) {
    if (!overlap(operand.pieces[i], box, part)) continue;
    const View &from = task.tensors[operand.pieces[i].tensor];
    const i64 start = start_of(operand.pieces[i], from, part), w = part.size[W], c = part.size[C];
    float *first = to.data;
    for (int a = D; a < AXES; a++) first += (part.at[a] - box.at[a]) * to.step[a];
    for (i64 z = 0; z < part.size[D]; z++)
      for (i64 y = 0; y < part.size[H]; y++) {
        float *row = first + z * to.step[D] + y * to.step[H];
        const i64 at = start + z * from.step[D] + y * from.step[H];
        if (type == FLOAT32)
          copy_row(row, to.step[W], from.data + at, from.step, w, c);
        else
          widen(row, to.step[W], (const half *)from.data + at, from.step, w, c);
      }
  }
}

static void fill(float *to, i64 count, float value) {
  for (i64 i = 0; i < count; i += LANES) store_some(to + i, splat(value), count - i);
}

// As `gather`, into whole rows of which all the rest holds `padding`.
static void copy_padded(const Task &task, const Operand &operand, const Box &box, const View &view,
                        float padding) {
  const i64 channels = view.step[W], row = view.step[H];
  const i64 left = least(most(-box.at[W], 0), box.size[W]);
  const i64 right = most(least(operand.size[W] - box.at[W], box.size[W]), left);
  const bool ragged = box.at[C] + channels > operand.size[C];
  for (i64 z = 0; z < box.size[D]; z++)
    for (i64 y = 0; y < box.size[H]; y++) {
      float *to = view.data + z * view.step[D] + y * row;
      const i64 d = box.at[D] + z, h = box.at[H] + y;
      if (ragged || d < 0 || d >= operand.size[D] || h < 0 || h >= operand.size[H]) {
        fill(to, row, padding);
      } else {
        fill(to, left * channels, padding);
        fill(to + right * channels, row - right * channels, padding);
      }
    }
  gather(task, operand, box, view);
}

// A box of one sample where it lies in one piece, with its channels adjacent; or no data.
static View in_place(const Task &task, const Operand &operand, const Box &box) {
  Box part;
  for (i64 i = 0; i < operand.count && task.layer.type == FLOAT32; i++) {
    const Piece &piece = operand.pieces[i];
    View view = task.tensors[piece.tensor];
    if (overlap(piece, box, part) && !memcmp(&part, &box, sizeof box) &&
        (view.step[C] == 1 || box.size[C] == 1)) {
      view.data += start_of(piece, view, part);
      return view;
    }
  }
  return {};
}

// The same, or else a copy, with channels that are readable in whole `unit`s. What lies outside the
// operand holds `padding`.
static View locate(Task &task, const Operand &operand, const Box &box, i64 unit, float padding) {
  const i64 channels = round_up(box.size[C], unit);
  if (channels == box.size[C])
    if (const View found = in_place(task, operand, box); found.data) return found;
  i64 row = box.size[W] * channels, slice = box.size[H] * row;
  View view = {task.take<float>(box.size[D] * slice), {0, slice, row, channels, 1}};
  copy_padded(task, operand, box, view, padding);
  return view;
}

// The input that the windows of a box of the result cover.
static Box under_windows(const Layer &layer, Box box) {
  for (int a = D; a < C; a++) {
    box.at[a] = box.at[a] * layer.stride[a] - layer.pad[a];
    box.size[a] =
        (box.size[a] - 1) * layer.stride[a] + (layer.kernel[a] - 1) * layer.dilation[a] + 1;
  }
  box.size[C] = layer.input.size[C];
  return box;
}

static View locate_input(Task &task, const Box &box, i64 unit) {
  return locate(task, task.layer.input, under_windows(task.layer, box), unit, 0);
}

// What is added to the task's box. Its data is null if nothing is.
static View locate_residual(Task &task) {
  const Layer &layer = task.layer;
  if (!layer.residual.count) return {};
  return locate(task, layer.residual, task.box, 1, 0);
}

// Where the task's box lies in the result.
static View locate_result(const Task &task) {
  View view = task.tensors[0];
  for (int a = 0; a < C; a++) view.step[a] *= task.layer.spread[a];
  view.data = address(view, task.box.at);
  return view;
}
