// Windows that keep channels apart: depthwise convolutions, with weights as [tap][channel],
// max pooling, and operators on single elements.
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

// (input - mean) * scale + shift where the layer has those terms, then the epilogue.
static void elementwise(Task &task) {
  const int PIXELS = 4;
  const Layer &layer = task.layer;
  View input = locate_input(task, task.box, LANES), added = locate_residual(task);
  View result = locate_result(task);
  const i64 *size = task.box.size, channels = layer.size[C], lanes = round_up(channels, LANES);
  float *terms = task.take<float>(3 * lanes);
  if (layer.terms) {
    const View &given = task.tensors[layer.terms];
    fill(terms, 3 * lanes, 0);
    for (i64 i = 0; i < 3; i++)
      for (i64 c = 0; c < channels; c++)
        terms[i * lanes + c] = *address(given, {task.box.at[N], 0, 0, i, c});
  }
  for (i64 z = 0; z < size[D]; z++)
    for (i64 y = 0; y < size[H]; y++)
      for (i64 x = 0; x < size[W]; x += PIXELS) {
        i64 input_at[PIXELS], added_at[PIXELS], result_at[PIXELS];
        UNROLLED for (int p = 0; p < PIXELS; p++) {
          i64 column = least(x + p, size[W] - 1);
          input_at[p] = column * input.step[W], added_at[p] = column * added.step[W];
          result_at[p] = column * result.step[W];
        }
        const i64 at[AXES] = {0, z, y, 0, 0};
        const float *from = address(input, at), *more = added.data ? address(added, at) : nullptr;
        float *to = address(result, at);
        for (i64 c = 0; c < channels; c += LANES) {
          vec values[PIXELS];
          UNROLLED for (int p = 0; p < PIXELS; p++) values[p] = load(from + input_at[p] + c);
          if (layer.terms) {
            vec mean = load(terms + c), scale = load(terms + lanes + c);
            vec shift = load(terms + 2 * lanes + c);
            UNROLLED for (int p = 0; p < PIXELS; p++) values[p] = (values[p] - mean) * scale + shift;
          }
          finish(values, layer, layer.slopes + c, more ? more + c : more, added_at, to + c, result_at,
                 channels - c);
        }
      }
}
