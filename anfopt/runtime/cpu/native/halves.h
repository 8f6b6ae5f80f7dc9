// Tensors of bfloat16 or float16. Kernels compute in float32: what they read is widened as it is
// gathered, and a task makes its box in scratch, from where it is rounded into the result.
#pragma once
#include "layer.h"

typedef uint16_t half;
typedef half hvec __attribute__((vector_size(2 * LANES)));

const int FRACTION = 23, HALF_FRACTION = 10; // bits, of float32 and of float16
const int REBIAS = (127 - 15) << FRACTION;   // from float16's exponent to float32's
const int HALF_INFINITY = 31 << HALF_FRACTION;

template <Type TYPE> INLINE vec widened(hvec halves) {
  const uvec bits = __builtin_convertvector(halves, uvec);
  if (TYPE == BFLOAT16) return (vec)(bits << 16);
  const ivec size = (ivec)(bits & INT16_MAX);
  ivec wide = (size << (FRACTION - HALF_FRACTION)) + REBIAS;
  wide = size >= HALF_INFINITY ? wide + REBIAS : wide;
  wide = size < 1 << HALF_FRACTION ? (ivec)(__builtin_convertvector(size, vec) * 0x1p-24f) : wide;
  return (vec)((uvec)wide | bits >> 15 << 31);
}

// To the nearest, and ties to even. All ones is a NaN.
template <Type TYPE> INLINE hvec rounded(vec v) {
  uvec bits = (uvec)v;
  if (TYPE == BFLOAT16) {
    bits = (bits + INT16_MAX + (bits >> 16 & 1)) >> 16;
  } else { // adding a power of two leaves the count of float16's steps in the low bits
    const int gap = FRACTION - HALF_FRACTION;
    const vec size = at_most((vec)(bits & INT32_MAX), splat(0x1p16f));
    const uvec power = (uvec)at_least(size, splat(0x1p-14f)) >> FRACTION << FRACTION;
    const uvec rounder = power + (gap << FRACTION), steps = (uvec)(size + (vec)rounder) - rounder;
    bits = (((power - REBIAS) >> gap) - (1 << HALF_FRACTION) + steps) | bits >> 31 << 15;
  }
  return __builtin_convertvector(bits | (uvec)(v != v), hvec);
}

// A row of `w` pixels with `c` channels. They lie `step` apart, and become adjacent.
template <Type TYPE>
static void widen_row(float *to, i64 pixel, const half *from, const i64 *step, i64 w, i64 c) {
  if (pixel == c && step[W] == c && step[C] == 1) c *= w, w = 1;
  for (i64 x = 0; x < w; x++, to += pixel, from += step[W])
    for (i64 k = 0; k < c; k += LANES) {
      hvec halves = {};
      if (step[C] == 1 && c >= LANES)
        memcpy(&halves, from + (k = least(k, c - LANES)), sizeof halves);
      else
        for (i64 i = 0; i < least(c - k, LANES); i++) halves[i] = from[(k + i) * step[C]];
      store_some(to + k, widened<TYPE>(halves), c - k);
    }
}

// The first `c` channels of `w` pixels.
template <Type TYPE>
static void round_row(half *to, i64 to_pixel, const float *from, i64 pixel, i64 w, i64 c) {
  if (pixel == c && to_pixel == c) c *= w, w = 1;
  for (i64 x = 0; x < w; x++, to += to_pixel, from += pixel)
    for (i64 k = 0; k < c; k += LANES) {
      if (c >= LANES) k = least(k, c - LANES);
      const hvec halves = rounded<TYPE>(load_some(from + k, c - k));
      if (c >= LANES)
        memcpy(to + k, &halves, sizeof halves);
      else
        for (i64 i = 0; i < c; i++) to[i] = halves[i];
    }
}

// Runs `perform` on a task whose result is of a half type. A transposed convolution's has all its
// panels, and any other's a run of channels.
template <class Perform> INLINE void perform_in_scratch(Task task, Perform perform) {
  const Layer &layer = task.layer;
  const View whole = task.tensors[0];
  i64 at[AXES] = {}, size[AXES] = {0, 0, 0, 0, layer.size[C]};
  if (layer.task_panels < layer.panel_count) {
    const Panel &last = layer.panels[task.last - 1];
    at[C] = layer.panels[task.first].channel, size[C] = last.channel + last.count - at[C];
  }
  View tensors[layer.tensors], &staged = tensors[0];
  memcpy(tensors, task.tensors, sizeof tensors);
  i64 floats = size[C], skipped = at[C], start = at[C];
  staged.step[C] = 1;
  for (int a = W; a >= N; a--) {
    at[a] = task.box.at[a] * layer.spread[a], size[a] = task.box.size[a] * layer.spread[a];
    staged.step[a] = floats, skipped += at[a] * floats, floats *= size[a];
    start += at[a] * whole.step[a];
  }
  const float *made = task.take<float>(floats);
  staged.data = (float *)made - skipped, task.tensors = tensors;
  perform(task);
  const auto round = layer.type == BFLOAT16 ? round_row<BFLOAT16> : round_row<FLOAT16>;
  for (i64 z = 0; z < size[D]; z++)
    for (i64 y = 0; y < size[H]; y++, made += staged.step[H])
      round((half *)whole.data + start + z * whole.step[D] + y * whole.step[H], whole.step[W], made,
            size[C], size[W], size[C]);
}
