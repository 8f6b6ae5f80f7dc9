// Any convolution as a product of pixels' windows, read in place, and panels of weights.
// Weights are laid out as [panel][tap][input channel][channel of the panel].
#pragma once
#include "gather.h"
#include "product.h"

// The offset of each pixel of the task's box in a view, the last repeated to fill a `unit` and
// one more.
static i64 *offsets(Task &task, const View &view, const i64 *stride, i64 unit) {
  const i64 *size = task.box.size;
  i64 count = round_up(size[D] * size[H] * size[W], unit) + unit, i = 0;
  i64 *table = task.take<i64>(count), step[C];
  for (int a = D; a < C; a++) step[a] = view.step[a] * (stride ? stride[a] : 1);
  for (i64 z = 0; z < size[D]; z++)
    for (i64 y = 0; y < size[H]; y++)
      for (i64 x = 0; x < size[W]; x++) table[i++] = z * step[D] + y * step[H] + x * step[W];
  for (; i < count; i++) table[i] = table[i - 1];
  return table;
}

// The offset of each tap of a window in a view, for windows of `width` along W.
static i64 *taps(Task &task, const View &view, i64 width) {
  const Layer &layer = task.layer;
  i64 *table = task.take<i64>(layer.kernel[D] * layer.kernel[H] * width), i = 0;
  for (i64 z = 0; z < layer.kernel[D]; z++)
    for (i64 y = 0; y < layer.kernel[H]; y++)
      for (i64 x = 0; x < width; x++)
        table[i++] = z * layer.dilation[D] * view.step[D] + y * layer.dilation[H] * view.step[H] +
                     x * layer.dilation[W] * view.step[W];
  return table;
}

struct Windows {
  const i64 *runs; // where each run of adjacent floats of a window starts
  i64 count, length;
};

template <int VECTORS, int PIXELS = pixels_for(VECTORS)>
static __attribute__((noinline)) void
direct_block(const Layer &layer, i64 index, const Windows &windows, const float *input,
             const i64 *input_at, const float *added, const i64 *added_at, float *result,
             const i64 *result_at) {
  const i64 lane = index * VECTORS * LANES;
  const float *weights = layer.weights + lane * windows.count * windows.length, *pixels[PIXELS];
  vec sums[VECTORS][PIXELS];
  UNROLLED for (int p = 0; p < PIXELS; p++) {
    pixels[p] = input + input_at[p];
    // These are the next block's lines: its own would come too late.
    UNROLLED for (int c = 0; c < VECTORS * LANES; c += 16) {
      __builtin_prefetch(result + result_at[PIXELS + p] + c, 1);
      if (added) __builtin_prefetch(added + added_at[PIXELS + p] + c);
    }
    UNROLLED for (int v = 0; v < VECTORS; v++) sums[v][p] = load(layer.bias + lane + v * LANES);
  }
  for (i64 run = 0; run < windows.count; run++)
    multiply(sums, pixels, windows.runs[run], windows.length, weights);
  UNROLLED for (int v = 0; v < VECTORS; v++) {
    i64 skip = v * LANES, count = layer.panels[index].count - skip;
    if (count > 0)
      finish(sums[v], layer, layer.slopes + lane + skip, added ? added + skip : added, added_at,
             result + skip, result_at, count);
  }
}

template <int VECTORS, int PIXELS = pixels_for(VECTORS)> static void direct(Task &task) {
  const Layer &layer = task.layer;
  View input = locate_input(task, task.box, 1), added = locate_residual(task);
  View result = locate_result(task);
  const i64 *input_at = offsets(task, input, layer.stride, PIXELS);
  const i64 *result_at = offsets(task, result, nullptr, PIXELS);
  const i64 *added_at = added.data ? offsets(task, added, nullptr, PIXELS) : result_at;
  i64 joined = input.step[W] * layer.dilation[W] == layer.depth ? layer.kernel[W] : 1;
  i64 width = layer.kernel[W] / joined,
      pixels = task.box.size[D] * task.box.size[H] * task.box.size[W];
  Windows windows = {taps(task, input, width), layer.kernel[D] * layer.kernel[H] * width,
                     joined * layer.depth};
  const i64 *step = task.tensors[0].step;
  for (i64 first = task.first; first < task.last; first += layer.cached_panels)
    for (i64 p = 0; p < pixels; p += PIXELS)
      for (i64 i = first; i < least(first + layer.cached_panels, task.last); i++) {
        const Panel &panel = layer.panels[i];
        i64 phase = panel.phase[D] * step[D] + panel.phase[H] * step[H] + panel.phase[W] * step[W];
        direct_block<VECTORS>(layer, i, windows, input.data + panel.input, input_at + p,
                              added.data ? added.data + panel.channel : nullptr, added_at + p,
                              result.data + phase + panel.channel, result_at + p);
      }
}
