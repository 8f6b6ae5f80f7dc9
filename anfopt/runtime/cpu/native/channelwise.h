// Windows that keep channels apart: depthwise convolutions, with weights as [tap][channel], and
// max pooling. They do little work for each byte, so they read each row of the input where it lies.
#pragma once
#include "epilogue.h"
#include "gather.h"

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
      UNROLLED for (int p = 0; p < RUN; p++) if (int k = x - p * STRIDE; k >= 0 && k < WIDTH)
          sums[p] = combine<KIND>(sums[p], value, weight[k]);
    }
    return;
  }
  for (i64 k = 0; k < layer.kernel[W]; k++, row += layer.dilation[W] * pixel) {
    vec weight = KIND == DEPTHWISE ? load(weights + k * lanes) : (vec){};
    UNROLLED for (int p = 0; p < RUN; p++) sums[p] =
        combine<KIND>(sums[p], load_some(row + p * layer.stride[W] * pixel, count), weight);
  }
}

// One row of the result, from a view of each row of its windows.
template <Kind KIND, int WIDTH, int STRIDE>
static void channelwise_row(const Layer &layer, const View *const *rows, i64 columns,
                            const float *added, i64 added_step, float *result, i64 result_step) {
  const i64 channels = layer.size[C], lanes = round_up(channels, LANES);
  const i64 count = layer.kernel[D] * layer.kernel[H];
  for (i64 first = 0; first < columns; first += RUN) {
    const i64 x = most(least(first, columns - RUN), 0);
    i64 added_at[RUN], result_at[RUN];
    UNROLLED for (int p = 0; p < RUN; p++) {
      i64 column = least(x + p, columns - 1);
      added_at[p] = column * added_step, result_at[p] = column * result_step;
    }
    for (i64 c = 0; c < channels; c += LANES) {
      vec sums[RUN], start = KIND == MAXIMUM ? splat(-__builtin_inff()) : load(layer.bias + c);
      UNROLLED for (int p = 0; p < RUN; p++) sums[p] = start;
      auto add_rows = [&](i64 left) __attribute__((always_inline)) {
        for (i64 r = 0; r < count; r++) {
          const i64 pixel = rows[r]->step[W];
          const float *row = rows[r]->data + x * layer.stride[W] * pixel + c;
          if (STRIDE && r >= count - STRIDE) // the rows that the last one did not read
            UNROLLED for (int p = RUN * STRIDE; p < 2 * RUN * STRIDE; p++)
              __builtin_prefetch(row + (p + WIDTH - 1) * pixel);
          slide<KIND, WIDTH, STRIDE>(sums, layer, row, pixel,
                                     layer.weights + r * layer.kernel[W] * lanes + c, lanes, left);
        }
      };
      HAS_MASKS && channels - c < LANES ? add_rows(channels - c) : add_rows(LANES);
      finish(sums, layer,
             {c, channels - c, added ? added + c : added, added_at, result + c, result_at});
    }
  }
}

template <Kind KIND> static void channelwise_box(Task task) {
  const Layer &layer = task.layer;
  const i64 *size = task.box.size, width = layer.dilation[W] == 1 ? layer.kernel[W] : 0;
  auto make_row = channelwise_row<KIND, 0, 0>;
  if constexpr (KIND == DEPTHWISE) {
    if (width == 3 && layer.stride[W] == 1) make_row = channelwise_row<KIND, 3, 1>;
    if (width == 3 && layer.stride[W] == 2) make_row = channelwise_row<KIND, 3, 2>;
    if (width == 5 && layer.stride[W] == 1) make_row = channelwise_row<KIND, 5, 1>;
    if (width == 5 && layer.stride[W] == 2) make_row = channelwise_row<KIND, 5, 2>;
    if (width == 7 && layer.stride[W] == 1) make_row = channelwise_row<KIND, 7, 1>;
  }
  View added = locate_residual(task), result = locate_result(task);
  Box runs = task.box;
  runs.size[W] = most(size[W], RUN);
  const Box patch = under_windows(layer, runs);
  View *views = task.take<View>(patch.size[D] * patch.size[H]);
  for (i64 z = 0; z < patch.size[D]; z++)
    for (i64 y = 0; y < patch.size[H]; y++) {
      Box row = patch;
      row.at[D] += z, row.at[H] += y, row.size[D] = row.size[H] = 1;
      views[z * patch.size[H] + y] =
          locate(task, layer.input, row, UNIT, KIND == MAXIMUM ? -__builtin_inff() : 0);
    }
  const View **rows = task.take<const View *>(layer.kernel[D] * layer.kernel[H]);
  for (i64 z = 0; z < size[D]; z++)
    for (i64 y = 0; y < size[H]; y++) {
      for (i64 i = 0; i < layer.kernel[D]; i++)
        for (i64 j = 0; j < layer.kernel[H]; j++)
          rows[i * layer.kernel[H] + j] =
              views + y * layer.stride[H] + j * layer.dilation[H] +
              (z * layer.stride[D] + i * layer.dilation[D]) * patch.size[H];
      make_row(layer, rows, size[W], added.data ? address(added, {0, z, y, 0, 0}) : nullptr,
               added.step[W], address(result, {0, z, y, 0, 0}), result.step[W]);
    }
}

// The runs that meet the padding along W are made apart, so that only their input is copied.
template <Kind KIND> static void channelwise(Task &task) {
  const Layer &layer = task.layer;
  const Box patch = under_windows(layer, task.box);
  const i64 first = task.box.at[W], last = first + task.box.size[W];
  const i64 left = patch.at[W] < 0 && last - first >= 2 * RUN ? first + RUN : first;
  const bool padded = patch.at[W] + patch.size[W] > layer.input.size[W];
  const i64 right = padded && last - left >= 2 * RUN ? last - RUN : last;
  const i64 cuts[] = {first, left, right, last};
  for (int i = 0; i < 3; i++) {
    task.box.at[W] = cuts[i], task.box.size[W] = cuts[i + 1] - cuts[i];
    if (task.box.size[W]) channelwise_box<KIND>(task);
  }
}
