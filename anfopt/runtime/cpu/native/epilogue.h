// What a kernel does to its sums before it stores them: shift, scale, offset, add or multiply,
// activate.
#pragma once
#include "layer.h"

// x times the normal distribution's share below it. The logarithm of the share beyond |x| is nearly
// a parabola, and this polynomial gives the share within 2e-7.
INLINE vec gelu(vec x) {
  const vec reach = splat(5.6f), a = at_most((vec)((ivec)x & INT32_MAX), reach);
  vec sum = ((a * 2.38616081e-5f - 6.89341076e-4f) * a + 7.82350237e-3f) * a - 5.30276615e-2f;
  sum = ((sum * a - 0.45904152f) * a - 1.15112184f) * a - 1;
  const vec beyond = a < reach ? power_of_two(sum) : (vec){};
  return x * (x > 0 ? 1 - beyond : beyond);
}

// 1 + tanh(u) is 2 / (1 + e^(-2u)).
INLINE vec tanh_gelu(vec x) {
  return x / decay(x * (x * x * 7.13548163e-2f + 1.59576912f)).plus(1);
}

INLINE vec hyperbolic_tangent(vec x) {
  const ivec sign = (ivec)x & INT32_MIN;
  const vec below = decay(2 * (vec)((ivec)x ^ sign)).less_one();
  return (vec)(((ivec)(below / (2 + below)) & INT32_MAX) | sign);
}

// x * tanh(log(1 + e^x)). From 20 on, that is x.
INLINE vec mish(vec x) {
  const vec grown = decay(-at_most(x, splat(20))).plus(-0.0f), above = grown * (grown + 2);
  return x * (above / (above + 2));
}

// The activations that are straight between a few points. The vectors all hold the same channels.
template <int COUNT> INLINE void bend(vec (&v)[COUNT], const Layer &layer, i64 lane) {
  if (layer.activation == CLAMP) {
    const vec low = splat(layer.low), high = splat(layer.high);
    UNROLLED for (int i = 0; i < COUNT; i++) v[i] = clamp(v[i], low, high);
  } else if (layer.activation == LEAKY) {
    const vec slope = load(layer.slopes + lane);
    UNROLLED for (int i = 0; i < COUNT; i++) v[i] = v[i] > 0 ? v[i] : v[i] * slope;
  }
}

template <int COUNT> INLINE void activate(vec (&v)[COUNT], const Layer &layer, i64 lane) {
  auto apply = [&](auto function) __attribute__((always_inline)) {
    UNROLLED for (vec &each : v) each = function(each);
  };
#define EACH(formula) apply([&](vec x) __attribute__((always_inline)) { return formula; })
  switch (layer.activation) {
  case SILU:
    return EACH(x / decay(x).plus(1));
  case SIGMOID:
    return EACH(1 / decay(x).plus(1));
  case GELU:
    return EACH(gelu(x));
  case TANH_GELU:
    return EACH(tanh_gelu(x));
  case HARDSWISH:
    return EACH(x * clamp(x + 3, splat(0), splat(6)) * (1.0f / 6));
  case HARDSIGMOID:
    return EACH(clamp(x + 3, splat(0), splat(6)) / 6);
  case TANH:
    return EACH(hyperbolic_tangent(x));
  case ELU:
    return EACH(x > 0 ? x : decay(-x).less_one() * load(layer.slopes + lane));
  case MISH:
    return EACH(mish(x));
  case SQUARE:
    return EACH(x * x);
  default:
    return bend(v, layer, lane);
  }
#undef EACH
}

// Where one vector of channels of several pixels is added from, if it is, and stored. `lane` is its
// place among the layer's values for each channel, and `count` how many channels are left.
struct Outlet {
  i64 lane, count;
  const float *added;
  const i64 *added_at;
  float *result;
  const i64 *result_at;

  void advance() { lane += LANES, count -= LANES, result += LANES, added += added ? LANES : 0; }
};

enum Level { SECOND_CACHE = 2, FIRST_CACHE };

// Asks for so many channels of every few pixels of an outlet that lies further on.
template <int PIXELS, int APART, int CHANNELS, int LEVEL = FIRST_CACHE>
INLINE void foresee_outlet(const Outlet &to, i64 added, i64 result) {
  UNROLLED for (int p = 0; p < PIXELS; p += APART)
    UNROLLED for (int c = 0; c < CHANNELS; c += 16)
      __builtin_prefetch(to.result + result + to.result_at[p] + c, 0, LEVEL);
  if (to.added)
    UNROLLED for (int p = 0; p < PIXELS; p += APART)
      UNROLLED for (int c = 0; c < CHANNELS; c += 16)
        __builtin_prefetch(to.added + added + to.added_at[p] + c, 0, LEVEL);
}

template <int PIXELS> INLINE void add(vec (&v)[PIXELS], const Outlet &to, i64 count) {
  UNROLLED for (int p = 0; p < PIXELS; p++) v[p] += load_some(to.added + to.added_at[p], count);
}

template <int PIXELS> INLINE void combine(vec (&v)[PIXELS], const Layer &layer, const Outlet &to) {
  if (!layer.multiplies) return add(v, to, to.count);
  UNROLLED for (int p = 0; p < PIXELS; p++) v[p] *= load_some(to.added + to.added_at[p], to.count);
}

// From the last pixel to the first, so one that only fills the registers may take the place of an
// earlier one.
template <int PIXELS> INLINE void put(const vec (&v)[PIXELS], const Outlet &to, i64 count) {
  UNROLLED for (int p = PIXELS - 1; p >= 0; p--)
    store_some(to.result + to.result_at[p], v[p], count);
}

// The outlet comes in parts: copied as a whole, it would wait for the stores that made it.
template <int PIXELS>
NOINLINE void finish_any(const vec *sums, const Layer &layer, i64 lane, i64 count,
                         const float *added, const i64 *added_at, float *result,
                         const i64 *result_at) {
  const Outlet to = {lane, count, added, added_at, result, result_at};
  vec v[PIXELS];
  UNROLLED for (int p = 0; p < PIXELS; p++) v[p] = sums[p];
  if (layer.shifts)
    UNROLLED for (int p = 0; p < PIXELS; p++) v[p] += load(layer.shifts + lane);
  if (layer.divides)
    UNROLLED for (int p = 0; p < PIXELS; p++) v[p] /= load(layer.scales + lane);
  else if (layer.scales)
    UNROLLED for (int p = 0; p < PIXELS; p++) v[p] *= load(layer.scales + lane);
  if (layer.offsets)
    UNROLLED for (int p = 0; p < PIXELS; p++) v[p] += load(layer.offsets + lane);
  if (added && !layer.adds_last) combine(v, layer, to);
  activate(v, layer, lane);
  if (added && layer.adds_last) combine(v, layer, to);
  put(v, to, count);
}

// Short epilogues stay in registers.
template <int PIXELS>
INLINE void finish(vec (&sums)[PIXELS], const Layer &layer, const Outlet &to) {
  if (layer.is_long || (to.count < LANES && !HAS_MASKS)) {
    vec spilled[PIXELS];
    UNROLLED for (int p = 0; p < PIXELS; p++) spilled[p] = sums[p];
    return finish_any<PIXELS>(spilled, layer, to.lane, to.count, to.added, to.added_at, to.result,
                              to.result_at);
  }
  const i64 count = HAS_MASKS ? to.count : LANES;
  if (to.added) add(sums, to, count);
  bend(sums, layer, to.lane);
  put(sums, to, count);
}
