// Windows that keep channels apart: depthwise convolutions, with weights as [tap][channel], and
// max pooling.
#pragma once
#include "gather.h"
#include "product.h"

template <Kind KIND> static void channelwise(Task &task) {
  const int PIXELS = 8;
  const Layer &layer = task.layer;
  const float padding = KIND == MAXIMUM ? -__builtin_inff() : 0;
  View input = locate_input(task, task.box, LANES, padding), added = locate_residual(task);
  View result = locate_result(task);
  const i64 *input_at = offsets(task, input, layer.stride, PIXELS);
  const i64 *result_at = offsets(task, result, nullptr, PIXELS);
  const i64 *added_at = added.data ? offsets(task, added, nullptr, PIXELS) : result_at;
  const i64 *tap_at = taps(task, input, layer.kernel[W]);
  const i64 count = layer.kernel[D] * layer.kernel[H] * layer.kernel[W];
  const i64 channels = layer.size[C], lanes = round_up(channels, LANES);
  for (i64 first = 0; first < task.box.size[D] * task.box.size[H] * task.box.size[W]; first += PIXELS) {
    const float *pixels[PIXELS];
    UNROLLED for (int p = 0; p < PIXELS; p++) pixels[p] = input.data + input_at[first + p];
    for (i64 c = 0; c < channels; c += LANES) {
      vec sums[PIXELS], start = KIND == MAXIMUM ? splat(padding) : load(layer.bias + c);
      UNROLLED for (int p = 0; p < PIXELS; p++) sums[p] = start;
      for (i64 tap = 0; tap < count; tap++) {
        const i64 k = tap_at[tap] + c;
        if (KIND == MAXIMUM) {
          UNROLLED for (int p = 0; p < PIXELS; p++) {
            vec x = load(pixels[p] + k), larger = x > sums[p] ? x : sums[p];
            sums[p] = (vec)((ivec)larger | (x != x));  // all ones is a NaN
          }
        } else {
          vec weight = load(layer.weights + tap * lanes + c);
          UNROLLED for (int p = 0; p < PIXELS; p++) sums[p] += load(pixels[p] + k) * weight;
        }
      }
      finish(sums, layer, layer.slopes + c, added.data ? added.data + c : nullptr, added_at + first,
             result.data + c, result_at + first, channels - c);
    }
  }
}
