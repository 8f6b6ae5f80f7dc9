// Where the floats of a direct convolution's windows lie: in place if they can, or else in
// whichever copy is the quickest to make.
#pragma once
#include "gather.h"

// Adjacent floats of a window. `leads` has a bit for each axis along which it has the first tap.
struct Run {
  i64 start, leads;
};

const i64 ONLY_PADDING = 1 << N; // in `leads`: in all windows of the task, so that it is left out

// The window of the task's first pixel starts at `view`. Few channels are `scattered`: each float
// is a run of its own, so they need not be adjacent.
struct Windows {
  View view;
  const Run *runs;
  i64 count, length;
  bool scattered;
};

INLINE bool is_spread(const Layer &layer) {
  return layer.spread[D] * layer.spread[H] * layer.spread[W] > 1;
}

INLINE i64 pixels_in(const i64 *size) { return size[D] * size[H] * size[W]; }

// Calls `visit` with the offset of each tap of `width` columns, and its `leads`.
template <class Visit> INLINE void each_tap(const Layer &layer, i64 width, Visit visit) {
  for (i64 z = 0; z < layer.kernel[D]; z++)
    for (i64 y = 0; y < layer.kernel[H]; y++)
      for (i64 x = 0; x < width; x++) {
        const i64 at[AXES] = {0, z * layer.dilation[D], y * layer.dilation[H],
                              x * layer.dilation[W]};
        visit(at, !z << D | !y << H | !x << W);
      }
}

static Windows windows_in(Task &task, const View &view, bool scattered) {
  const Layer &layer = task.layer;
  const bool is_row = !scattered && view.step[W] * layer.dilation[W] == layer.depth;
  const i64 width = is_row ? 1 : layer.kernel[W], channels = scattered ? layer.depth : 1;
  const i64 count = layer.kernel[D] * layer.kernel[H] * width * channels;
  Run *runs = task.take<Run>(count), *run = runs;
  each_tap(layer, width, [&](const i64(&at)[AXES], i64 leads) {
    for (i64 c = 0; c < channels; c++)
      *run++ = {address(view, at) - view.data + c * view.step[C], leads};
  });
  return {view, runs, count, layer.kernel[W] / width * layer.depth / channels, scattered};
}

// A copy of a box in which each channel has a plane of its own, as the input of a model has.
static View copy_planes(Task &task, Box box) {
  const i64 channels = box.size[C], slice = box.size[H] * box.size[W];
  const i64 plane = round_up(box.size[D] * slice, 32) + 16; // planes spread over the cache's sets
  const View view = {task.take<float>(channels * plane), {0, slice, box.size[W], 1, plane}};
  box.size[C] = 1;
  for (View each = view; box.at[C] < channels; box.at[C]++, each.data += plane)
    copy_padded(task, task.layer.input, box, each, 0);
  return view;
}

// A copy for each tap, of what it reads as the first does this box.
static Windows copy_taps(Task &task, const Box &first) {
  const Layer &layer = task.layer;
  const i64 row = first.size[W] * first.size[C], slice = first.size[H] * row;
  const i64 count = pixels_in(layer.kernel), floats = first.size[D] * slice;
  const View view = {task.take<float>(count * floats), {0, slice, row, first.size[C], 1}};
  Run *runs = task.take<Run>(count), *run = runs;
  View copy = view;
  each_tap(layer, layer.kernel[W], [&](const i64(&at)[AXES], i64 leads) {
    Box box = first;
    for (int a = D; a < C; a++) {
      box.at[a] += at[a];
      if (box.at[a] + box.size[a] <= 0 || box.at[a] >= layer.input.size[a]) leads |= ONLY_PADDING;
    }
    if (!(leads & ONLY_PADDING)) copy_padded(task, layer.input, box, copy, 0);
    *run++ = {copy.data - view.data, leads};
    copy.data += floats;
  });
  return {view, runs, count, layer.depth, false};
}

static Windows locate_windows(Task &task) {
  const Layer &layer = task.layer;
  const Box patch = under_windows(layer, task.box);
  const bool scattered = patch.size[C] < 8 && layer.fold == 1 && !is_spread(layer);
  if (const View view = in_place(task, layer.input, patch); view.data)
    return windows_in(task, view, scattered);
  Box first = patch;
  for (int a = D; a < C; a++) first.size[a] -= (layer.kernel[a] - 1) * layer.dilation[a];
  if (pixels_in(layer.kernel) * pixels_in(first.size) < pixels_in(patch.size))
    return copy_taps(task, first); // they lie far apart
  const bool is_planar = scattered && task.tensors[layer.input.pieces->tensor].step[C] != 1;
  const View copy = is_planar ? copy_planes(task, patch) : locate(task, layer.input, patch, 1, 0);
  return windows_in(task, copy, scattered);
}
