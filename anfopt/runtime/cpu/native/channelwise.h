// Windows that keep channels apart: depthwise convolutions, with weights as [tap][channel], and
// max pooling. They do little work for each byte, so they read each row of the input where it lies.
#pragma once
#include "epilogue.h"
#include "patches.h"

const int RUN = 8; // adjacent pixels that are computed together

// Without masks, an input whose channels end within a vector is copied, with whole ones.
const int UNIT = HAS_MASKS ? 1 : LANES;

template <Kind KIND> INLINE vec combine(vec sum, vec x, vec weight) {
  if (KIND == DEPTHWISE) return sum + x * weight;
  return (vec)((ivec)(x > sum ? x : sum) | (x != x)); // all ones is a NaN
}

// One row of a window, for a run of pixels. With a WIDTH known, each input is loaded only once.
template <Kind KIND, int WIDTH, int STRIDE>
INLINE void slide(vec (&sums)[RUN], const Layer &layer, const float *row, i64 pixel,
                  const float *weights, i64 lanes, i64 count) {
  if (WIDTH) {
    vec weight[WIDTH + !WIDTH] = {};
    if (KIND == DEPTHWISE)
      UNROLLED for (int k = 0; k < WIDTH; k++) weight[k] = load(weights + k * lanes);
    _Pragma("GCC unroll 32") for (int x = 0; x < (RUN - 1) * STRIDE + WIDTH; x++, row += pixel) {
      vec value = count < LANES ? load_some(row, count) : load(row);
      asm("" : "+r"(row)); // or the compiler keeps an address for each pixel, in memory
      UNROLLED for (int p = 0; p < RUN; p++)
        if (int k = x - p * STRIDE; k >= 0 && k < WIDTH)
          sums[p] = combine<KIND>(sums[p], value, weight[k]);
    }
    return;
  }
  for (i64 k = 0; k < layer.kernel[W]; k++, row += layer.dilation[W] * pixel) {
    vec weight = KIND == DEPTHWISE ? load(weights + k * lanes) : (vec){};
    UNROLLED for (int p = 0; p < RUN; p++)
      sums[p] = combine<KIND>(sums[p], load_some(row + p * layer.stride[W] * pixel, count), weight);
  }
}

template <int STRIDE> INLINE void foresee_run(const float *first, i64 pixel) {
  UNROLLED for (int p = 0; p < RUN * STRIDE; p++, first += pixel) {
    __builtin_prefetch(first);
    asm("" : "+r"(first)); // as above
  }
}

// What a thread asks for lies this many vectors of channels ahead, in this run or a later one.
const int LEAD = 2;

// A box of the result, from the lines of its input, as [D][H]. It goes down the rows with one
// vector of a run, so that those which windows share stay in the nearest cache.
template <Kind KIND, int WIDTH, int STRIDE>
static void channelwise_lines(const Layer &layer, const i64 *size, const Line *lines, i64 height,
                              const View &added, const View &result) {
  const i64 channels = layer.size[C], lanes = round_up(channels, LANES), columns = size[W];
  const i64 stride = STRIDE ? STRIDE : layer.stride[W], tall = layer.kernel[H],
            deep = layer.kernel[D];
  const i64 fresh = layer.dilation[H] > 1 ? tall - 1 : most(tall - layer.stride[H], 0);
  i64 added_at[RUN], result_at[RUN];
  UNROLLED for (int p = 0; p < RUN; p++) {
    added_at[p] = least(p, columns - 1) * added.step[W];
    result_at[p] = least(p, columns - 1) * result.step[W];
  }
  i64 later_x = LEAD * LANES / lanes * RUN, later_c = LEAD * LANES % lanes;
  for (i64 first = 0; first < columns; first += RUN)
    for (i64 c = 0; c < channels; c += LANES) {
      const i64 x = most(least(first, columns - RUN), 0);
      const vec start = KIND == MAXIMUM ? splat(-__builtin_inff()) : load(layer.bias + c);
      for (i64 z = 0; z < size[D]; z++) {
        Outlet to = {c,
                     channels - c,
                     added.data ? address(added, {0, z, 0, x, c}) : nullptr,
                     added_at,
                     address(result, {0, z, 0, x, c}),
                     result_at};
        const i64 added_lead = (later_x - x) * added.step[W] + later_c - c;
        const i64 result_lead = (later_x - x) * result.step[W] + later_c - c;
        for (i64 y = 0; y < size[H]; y++, to.added += added.step[H], to.result += result.step[H]) {
          foresee_outlet<RUN, 1, 1>(to, added_lead, result_lead);
          vec sums[RUN];
          UNROLLED for (vec &sum : sums) sum = start;
          auto add_rows = [&](i64 left) __attribute__((always_inline)) {
            const float *weights = layer.weights + c;
            for (i64 i = 0; i < deep; i++) {
              const Line *line = lines + (z * layer.stride[D] + i * layer.dilation[D]) * height +
                                 y * layer.stride[H];
              for (i64 j = 0; j < tall; j++, line += layer.dilation[H]) {
                const i64 pixel = line->pixel;
                if (j >= fresh || !y)
                  foresee_run<STRIDE ? STRIDE : 1>(
                      line->data + (later_x * stride + (WIDTH > 2)) * pixel + later_c,
                      STRIDE ? pixel : stride * pixel);
                slide<KIND, WIDTH, STRIDE>(sums, layer, line->data + x * stride * pixel + c, pixel,
                                           weights, lanes, left);
                weights += layer.kernel[W] * lanes;
              }
            }
          };
          const bool is_ragged = HAS_MASKS && channels - c < LANES;
          is_ragged ? add_rows(channels - c) : add_rows(LANES);
          finish(sums, layer, to);
        }
      }
      if ((later_c += LANES) == lanes) later_c = 0, later_x += RUN;
    }
}

template <Kind KIND> static void channelwise_box(Task task) {
  const Layer &layer = task.layer;
  const i64 *size = task.box.size, width = layer.dilation[W] == 1 ? layer.kernel[W] : 0;
  const i64 stride = layer.stride[W];
  auto make = channelwise_lines<KIND, 0, 0>;
  if (width == 2 && stride == 2) make = channelwise_lines<KIND, 2, 2>;
  if (width == 3 && stride == 1) make = channelwise_lines<KIND, 3, 1>;
  if (width == 3 && stride == 2) make = channelwise_lines<KIND, 3, 2>;
  if constexpr (KIND == DEPTHWISE) {
    if (width == 5 && stride == 1) make = channelwise_lines<KIND, 5, 1>;
    if (width == 5 && stride == 2) make = channelwise_lines<KIND, 5, 2>;
    if (width == 7 && stride == 1) make = channelwise_lines<KIND, 7, 1>;
  }
  const View added = locate_residual(task), result = locate_result(task);
  Box runs = task.box;
  runs.size[W] = most(size[W], RUN);
  const Box patch = under_windows(layer, runs);
  const float padding = KIND == MAXIMUM ? -__builtin_inff() : 0;
  const Line *lines = locate_lines(task, layer.input, patch, UNIT, padding);
  make(layer, size, lines, patch.size[H], added, result);
}

// The runs that meet the padding along W, or another piece, are made apart, so that only their
// input is copied.
template <Kind KIND> static void channelwise(Task &task) {
  const Layer &layer = task.layer;
  const Box patch = under_windows(layer, task.box);
  i64 inner, end;
  widest_piece(layer.input, patch, inner, end);
  const i64 first = task.box.at[W], last = first + task.box.size[W], span = RUN * layer.stride[W];
  const i64 before = round_up(inner, span) / layer.stride[W];
  const i64 after = round_up(patch.size[W] - end, span) / layer.stride[W];
  const i64 left = before + RUN <= last - first ? first + before : first;
  const i64 right = after + RUN <= last - left ? last - after : last;
  const i64 cuts[] = {first, left, right, last};
  for (int i = 0; i < 3; i++) {
    task.box.at[W] = cuts[i], task.box.size[W] = cuts[i + 1] - cuts[i];
    if (task.box.size[W]) channelwise_box<KIND>(task);
  }
}
