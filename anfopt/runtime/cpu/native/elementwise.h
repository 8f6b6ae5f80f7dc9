// Norms and activations that follow no convolution.
#pragma once
#include <initializer_list>

#include "epilogue.h"
#include "gather.h"

// A run reads its pixels side by side, which the processor does not take for one stream. So this
// asks for the `count` pixels that lie a page further on.
INLINE void foresee(const float *first, i64 step, i64 channels, i64 count) {
  const float *from = first + most(count * step, 1024);
  if (step == channels)
    for (i64 i = 0; i < count * step; i += 16) __builtin_prefetch(from + i);
}

// Calls `make` for each run of PIXELS along W in a box, with where each of its pixels is read and
// the outlet of its first channels. The last pixel of a row is repeated to fill a run.
template <int PIXELS, class Make>
INLINE void each_run(const Box &box, const View &input, const View &added, const View &result,
                     Make make) {
  for (i64 z = 0; z < box.size[D]; z++)
    for (i64 y = 0; y < box.size[H]; y++) {
      const i64 at[AXES] = {0, z, y, 0, 0};
      const float *row = address(input, at), *more = added.data ? address(added, at) : nullptr;
      float *to = address(result, at);
      for (i64 x = 0; x < box.size[W]; x += PIXELS) {
        const float *from[PIXELS];
        i64 added_at[PIXELS], result_at[PIXELS];
        UNROLLED for (int p = 0; p < PIXELS; p++) {
          const i64 column = least(x + p, box.size[W] - 1);
          from[p] = row + column * input.step[W];
          added_at[p] = column * added.step[W], result_at[p] = column * result.step[W];
        }
        foresee(from[0], input.step[W], box.size[C], PIXELS);
        if (more) foresee(more + added_at[0], added.step[W], box.size[C], PIXELS);
        make(from, Outlet{0, box.size[C], more, added_at, to, result_at});
      }
    }
}

// (input - mean) * scale + shift where the layer has those terms, then the epilogue. Constant terms
// are its weights, as [term][channel].
NOINLINE void elementwise(Task &task) {
  const int PIXELS = 8;
  const Layer &layer = task.layer;
  const View input = locate_input(task, task.box, 1), added = locate_residual(task);
  const i64 channels = layer.size[C], lanes = round_up(channels, LANES);
  const float *terms = layer.weights;
  if (layer.terms < layer.tensors) {
    float *own = task.take<float>(3 * lanes);
    const View &given = task.tensors[layer.terms];
    terms = own;
    fill(own, 3 * lanes, 0);
    for (i64 i = 0; i < 3; i++)
      for (i64 c = 0; c < channels; c++)
        own[i * lanes + c] = *address(given, {task.box.at[N], 0, 0, i, c});
  }
  auto make = [&](const float *const *from, Outlet to) __attribute__((always_inline)) {
    for (; to.count > 0; to.advance()) {
      vec values[PIXELS];
      UNROLLED for (int p = 0; p < PIXELS; p++) values[p] = load_some(from[p] + to.lane, to.count);
      if (terms) {
        const vec mean = load(terms + to.lane), scale = load(terms + lanes + to.lane);
        const vec shift = load(terms + 2 * lanes + to.lane);
        UNROLLED for (int p = 0; p < PIXELS; p++) values[p] = (values[p] - mean) * scale + shift;
      }
      finish(values, layer, to);
    }
  };
  const View result = locate_result(task);
  Box box = task.box;
  // Few channels that lie densely fill a vector several pixels at a time. Their terms are repeated.
  const i64 together = LANES % channels ? 1 : LANES / channels;
  const bool is_dense = input.step[W] == channels && result.step[W] == channels &&
                        (!added.data || added.step[W] == channels);
  View views[] = {input, added, result};
  Box rest = box;
  rest.size[W] = 0;
  if (together > 1 && is_dense && !terms) {
    for (View &view : views) view.step[W] *= together;
    rest.size[W] = 1, rest.size[C] = box.size[W] % together * channels;
    box.size[W] /= together, box.size[C] = LANES;
  }
  for (const Box *part : {&box, &rest}) {
    each_run<PIXELS>(*part, views[0], views[1], views[2], make);
    for (View &view : views) view.data += part->size[W] * view.step[W];
  }
}
