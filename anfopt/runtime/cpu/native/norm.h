// Norms over the channels of each pixel: LayerNorm, RMSNorm and division by the length.
#pragma once
#include "elementwise.h"

// Sums are taken about a pixel's first channel, so they lose nothing on data that is far from zero.
// The layer's weights and bias are those of each channel.
NOINLINE void norm(Task &task) {
  const int PIXELS = 4;
  const Layer &layer = task.layer;
  const View input = locate_input(task, task.box, 1), added = locate_residual(task);
  const View result = locate_result(task);
  const i64 channels = layer.size[C], whole = channels / LANES * LANES;
  const float share = 1.0f / channels;
  const ivec rest = first_lanes(channels - whole);
  each_run<PIXELS>(task.box, input, added, result, [&](const float *const *from, Outlet to) {
    vec first[PIXELS] = {}, mean[PIXELS] = {};
    auto centred = [&](int p, i64 c, i64 count) __attribute__((always_inline)) {
      return load_some(from[p] + c, count) - first[p] - mean[p];
    };
    auto averages = [&](auto term) __attribute__((always_inline)) {
      vec sums[PIXELS] = {};
      for (i64 c = 0; c < whole; c += LANES)
        UNROLLED for (int p = 0; p < PIXELS; p++) sums[p] += term(centred(p, c, LANES));
      if (whole < channels)
        UNROLLED for (int p = 0; p < PIXELS; p++)
          sums[p] += term((vec)((ivec)centred(p, whole, channels - whole) & rest));
      return totals(sums[0], sums[1], sums[2], sums[3]) * share;
    };
    if (layer.centres) {
      UNROLLED for (int p = 0; p < PIXELS; p++) first[p] = splat(*from[p]);
      const vec means = averages([](vec v) { return v; });
      UNROLLED for (int p = 0; p < PIXELS; p++) mean[p] = splat(means[p]);
    }
    const vec squares = averages([](vec v) { return v * v; }) + layer.epsilon;
    const vec scales = 1 / at_least(square_root(squares), splat(layer.floor));
    vec scale[PIXELS];
    UNROLLED for (int p = 0; p < PIXELS; p++) scale[p] = splat(scales[p]);
    for (; to.count > 0; to.advance()) {
      const vec weight = load(layer.weights + to.lane), bias = load(layer.bias + to.lane);
      vec values[PIXELS];
      UNROLLED for (int p = 0; p < PIXELS; p++)
        values[p] = centred(p, to.lane, to.count) * scale[p] * weight + bias;
      finish(values, layer, to);
    }
  });
}
