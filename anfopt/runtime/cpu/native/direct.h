// Any convolution as a product of pixels' windows, read in place, and panels of weights.
// Weights are laid out as [panel][tap][input channel][channel of the panel]. A panel of too few
// channels to fill a vector is folded: see `multiply`.
#pragma once
#include "epilogue.h"
#include "gather.h"
#include "product.h"

// The offsets of pixels in the input, in what is added and in the result.
struct Pixels {
  i64 count, *input_at, *added_at, *result_at;
};

// Those of the task's box that have their flag set, or all if there are no flags. The last is
// repeated to fill a `unit` and one more.
static Pixels list_pixels(Task &task, const bool *flags, const View &input, const View &added,
                          const View &result, i64 unit) {
  const i64 *size = task.box.size, *stride = task.layer.stride;
  const i64 room = round_up(size[D] * size[H] * size[W], unit) + unit;
  auto list = [&](const View &view, i64 deep, i64 down, i64 across, i64 &count) {
    i64 *table = task.take<i64>(room), i = 0;
    const bool *flag = flags;
    const i64 columns = size[W], step = across * view.step[W];
    for (i64 z = 0; z < size[D]; z++)
      for (i64 y = 0; y < size[H]; y++) {
        const i64 row = z * deep * view.step[D] + y * down * view.step[H];
        if (flags) {
          for (i64 x = 0; x < columns; x++)
            if (*flag++) table[i++] = row + x * step;
        } else {
          _Pragma("GCC unroll 4") for (i64 x = 0; x < columns; x++) table[i++] = row + x * step;
        }
      }
    count = i;
    for (const i64 end = round_up(i, unit) + unit; i < end; i++) table[i] = table[i - 1];
    return table;
  };
  Pixels pixels;
  pixels.input_at = list(input, stride[D], stride[H], stride[W], pixels.count);
  pixels.result_at = list(result, 1, 1, 1, pixels.count);
  pixels.added_at = added.data ? list(added, 1, 1, 1, pixels.count) : pixels.result_at;
  return pixels;
}

// Adjacent floats of a window. `leads` has a bit for each axis along which it has the first tap.
struct Run {
  i64 start, leads;
};

struct Windows {
  const Run *runs;
  i64 count, length;
};

static Windows list_runs(Task &task, const View &view) {
  const Layer &layer = task.layer;
  const i64 joined = view.step[W] * layer.dilation[W] == layer.depth ? layer.kernel[W] : 1;
  const i64 width = layer.kernel[W] / joined, count = layer.kernel[D] * layer.kernel[H] * width;
  Run *runs = task.take<Run>(count), *run = runs;
  for (i64 z = 0; z < layer.kernel[D]; z++)
    for (i64 y = 0; y < layer.kernel[H]; y++)
      for (i64 x = 0; x < width; x++, run++) {
        run->start = z * layer.dilation[D] * view.step[D] + y * layer.dilation[H] * view.step[H] +
                     x * layer.dilation[W] * view.step[W];
        run->leads = !z << D | !y << H | !x << W;
      }
  return {runs, count, joined * layer.depth};
}

template <int VECTORS, int FOLD = 1, int PIXELS = pixels_for(VECTORS)>
static __attribute__((noinline)) void
direct_block(const Layer &layer, const float *weights, i64 index, const Windows &windows,
             const float *input, const i64 *input_at, const float *added, const i64 *added_at,
             float *result, const i64 *result_at, Foresight ahead) {
  const i64 width = VECTORS * LANES, lane = index * width, lacks = layer.panels[index].lacks;
  const float *pixels[PIXELS];
  weights += lane / FOLD * windows.count * windows.length;
  vec sums[VECTORS][PIXELS];
  UNROLLED for (int p = 0; p < PIXELS; p++) {
    pixels[p] = input + input_at[p];
    // These are the next block's lines: its own would come too late.
    UNROLLED for (int c = 0; c < VECTORS * LANES; c += 16) {
      __builtin_prefetch(result + result_at[PIXELS + p] + c, 1);
      if (added) __builtin_prefetch(added + added_at[PIXELS + p] + c);
    }
    UNROLLED for (int v = 0; v < VECTORS; v++)
      sums[v][p] = FOLD > 1 ? (vec){} : load(layer.bias + lane + v * LANES);
  }
  for (const Run *run = windows.runs; run < windows.runs + windows.count; run++) {
    // A tap that the panel lacks is left out: as a weight of zero, it would spread a NaN.
    const i64 missing = run->leads & lacks;
    const i64 skip = !missing ? 0 : missing == 1 << W ? layer.depth : windows.length;
    weights += skip * width / FOLD;
    multiply<FOLD>(sums, pixels, run->start + skip, windows.length - skip, weights, ahead);
  }
  if constexpr (FOLD > 1)
    UNROLLED for (vec &sum : sums[0]) {
      UNROLLED for (int lanes = FOLD; lanes > 1; lanes /= 2) sum = pair_sums(sum, sum);
      sum += load(layer.bias + lane);
    }
  UNROLLED for (int v = 0; v < VECTORS; v++) {
    i64 skip = v * LANES, count = layer.panels[index].count - skip;
    if (count > 0)
      finish(
          sums[v], layer,
          {lane + skip, count, added ? added + skip : added, added_at, result + skip, result_at});
  }
}

// Makes the flagged pixels of the task's box, of which there is at least one.
static void convolve(Task &task, const View &input, const View &added, const float *weights,
                     const bool *flags) {
  const Layer &layer = task.layer;
  const View result = locate_result(task);
  const i64 unit = pixels_for(layer.vectors), *step = task.tensors[0].step;
  const Pixels pixels = list_pixels(task, flags, input, added, result, unit);
  const Windows windows = list_runs(task, input);
  auto block = layer.fold == 2      ? direct_block<1, 2>
               : layer.fold == 4    ? direct_block<1, 4>
               : layer.fold == 8    ? direct_block<1, least(8, LANES)>
               : layer.vectors == 1 ? direct_block<1>
               : layer.vectors == 2 ? direct_block<2>
                                    : direct_block<3>;
  const i64 steps = windows.count * windows.length / layer.fold,
            panel_floats = steps * layer.vectors * LANES;
  const i64 block_floats = unit * layer.stride[W] * input.step[W];
  for (i64 first = task.first; first < task.last; first += layer.cached_panels) {
    // What comes next may lie far away, and is fetched evenly over the time of what comes now:
    // other panels if there are any, and else the newest input of later pixels.
    const i64 last = least(first + layer.cached_panels, task.last);
    const i64 next = last < task.last ? last : task.next.size[W] ? task.next_first : first;
    const i64 coming =
        least(least(layer.cached_panels, layer.task_panels), layer.panel_count - next);
    const i64 blocks = (last - first) * ((pixels.count + unit - 1) / unit);
    Foresight ahead = over(weights + next * panel_floats, coming * panel_floats, blocks * steps);
    const Foresight row =
        over(input.data + windows.runs[windows.count - 1].start + 2 * block_floats, block_floats,
             (last - first) * steps);
    for (i64 p = 0; p < pixels.count; p += unit) {
      if (next == first) ahead = {row.at + pixels.input_at[p] * 4, row.pace};
      for (i64 i = first; i < last; i++, ahead.at += ahead.pace * steps) {
        const Panel &panel = layer.panels[i];
        i64 phase = panel.phase[D] * step[D] + panel.phase[H] * step[H] + panel.phase[W] * step[W];
        block(layer, weights, i, windows, input.data + panel.input, pixels.input_at + p,
              added.data ? added.data + panel.channel : nullptr, pixels.added_at + p,
              result.data + phase + panel.channel, pixels.result_at + p, ahead);
      }
    }
  }
}

static void direct(Task &task) {
  const View input = locate_input(task, task.box, 1), added = locate_residual(task);
  convolve(task, input, added, task.layer.weights, nullptr);
}
