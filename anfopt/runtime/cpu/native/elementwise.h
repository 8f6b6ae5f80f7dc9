// Norms and activations that follow no convolution.
#pragma once
#include "gather.h"
#include "product.h"

// (input - mean) * scale + shift where the layer has those terms, then the epilogue. Constant terms
// are its weights, as [term][channel].
static void elementwise(Task &task) {
  const int PIXELS = 4;
  const Layer &layer = task.layer;
  View input = locate_input(task, task.box, LANES), added = locate_residual(task);
  View result = locate_result(task);
  const i64 *size = task.box.size, channels = layer.size[C], lanes = round_up(channels, LANES);
  const float *terms = layer.weights;
  if (layer.terms) {
    float *own = task.take<float>(3 * lanes);
    const View &given = task.tensors[layer.terms];
    terms = own;
    fill(own, 3 * lanes, 0);
    for (i64 i = 0; i < 3; i++)
      for (i64 c = 0; c < channels; c++)
        own[i * lanes + c] = *address(given, {task.box.at[N], 0, 0, i, c});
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
          if (terms) {
            vec mean = load(terms + c), scale = load(terms + lanes + c);
            vec shift = load(terms + 2 * lanes + c);
            UNROLLED for (int p = 0; p < PIXELS; p++) values[p] =
                (values[p] - mean) * scale + shift;
          }
          finish(values, layer, layer.slopes + c, more ? more + c : more, added_at, to + c,
                 result_at, channels - c);
        }
      }
}
