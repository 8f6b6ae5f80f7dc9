// Vectors of floats, as wide as the processor's, and what the kernels do with them.
#pragma once
#include <stdint.h>
#include <string.h>
#ifdef __AVX__
#include <immintrin.h>
#endif

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#ifndef REGISTERS
#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef float unaligned __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

INLINE constexpr i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 round_up(i64 n, i64 unit) { return (n + unit - 1) / unit * unit; }
INLINE vec splat(float x) { return x - (vec){}; }
INLINE void store(float *p, vec v) { *(unaligned *)p = v; }
INLINE vec load(const float *p) { return *(const unaligned *)p; }

// All ones in the first `count` lanes.
INLINE ivec first_lanes(i64 count) {
  ivec places;
  UNROLLED for (int i = 0; i < LANES; i++) places[i] = i;
  return places < (int32_t)least(count, LANES);
}

// The lanes from `count` on are zeros, and their memory is not touched.
INLINE vec load_some(const float *p, i64 count);
INLINE void store_some(float *p, vec v, i64 count);

#if defined(__AVX512F__) && LANES == 16
const bool HAS_MASKS = true; // so part of a vector costs no more than all of it

INLINE __mmask16 mask_of(i64 count) { return (1 << least(count, LANES)) - 1; }
INLINE vec load_some(const float *p, i64 count) { return _mm512_maskz_loadu_ps(mask_of(count), p); }
INLINE void store_some(float *p, vec v, i64 count) { _mm512_mask_storeu_ps(p, mask_of(count), v); }
#else
const bool HAS_MASKS = false;

INLINE vec load_some(const float *p, i64 count) {
  if (count >= LANES) return load(p);
#if defined(__AVX__) && LANES == 8
  return _mm256_maskload_ps(p, (__m256i)first_lanes(count));
#else
  vec v = {};
  for (int i = 0; i < count; i++) v[i] = p[i];
  return v;
#endif
}

// AVX's masked store is slower than this on AMD's processors.
INLINE void store_some(float *p, vec v, i64 count) {
  if (count >= LANES) return store(p, v);
  const char *from = (const char *)&v;
  UNROLLED for (int part = LANES / 2; part; part /= 2)
    if (count & part) {
      memcpy(p, from, 4 * part);
      p += part, from += 4 * part;
    }
}
#endif

// COUNT floats, again and again.
template <int COUNT> INLINE vec repeat(const float *p) {
  typedef int64_t pairs __attribute__((vector_size(4 * LANES)));
  if constexpr (COUNT == 1) return splat(*p);
  if constexpr (COUNT >= LANES) return load(p);
  if constexpr (COUNT == 2) {
    int64_t pair;
    memcpy(&pair, p, sizeof pair);
    return (vec)(pair + (pairs){});
  }
#if defined(__AVX512F__) && LANES == 16
  if constexpr (COUNT == 4) return _mm512_maskz_broadcast_f32x4(-1, _mm_loadu_ps(p));
  return _mm512_maskz_broadcast_f32x8(-1, _mm256_loadu_ps(p));
#elif defined(__AVX__) && LANES == 8
  return _mm256_broadcast_ps((const __m128 *)p);
#else
  vec v;
  UNROLLED for (int i = 0; i < LANES; i++) v[i] = p[i % COUNT];
  return v;
#endif
}

// Every second lane from FIRST on: those of `a`, then those of `b`.
template <int FIRST> INLINE vec alternate(vec a, vec b) {
#ifdef __clang__
  vec picked;
  UNROLLED for (int i = 0; i < LANES / 2; i++) {
    picked[i] = a[2 * i + FIRST], picked[i + LANES / 2] = b[2 * i + FIRST];
  }
  return picked;
#else
  ivec places;
  UNROLLED for (int i = 0; i < LANES; i++) places[i] = 2 * i + FIRST;
  return __builtin_shuffle(a, b, places);
#endif
}

INLINE vec pair_sums(vec a, vec b) { return alternate<0>(a, b) + alternate<1>(a, b); }

// The sum over each of four vectors, in the first four lanes.
INLINE vec totals(vec a, vec b, vec c, vec d) {
  vec sums = pair_sums(pair_sums(a, b), pair_sums(c, d));
  UNROLLED for (int lanes = LANES; lanes > 4; lanes /= 2) sums = pair_sums(sums, sums);
  return sums;
}

template <int LEFT = LANES> INLINE void transpose(vec (&rows)[LANES]) {
  vec dealt[LANES];
  UNROLLED for (int i = 0; i < LANES / 2; i++) {
    dealt[i] = alternate<0>(rows[2 * i], rows[2 * i + 1]);
    dealt[i + LANES / 2] = alternate<1>(rows[2 * i], rows[2 * i + 1]);
  }
  UNROLLED for (int i = 0; i < LANES; i++) rows[i] = dealt[i];
  if constexpr (LEFT > 2) transpose<LEFT / 2>(rows);
}

// A NaN in `v` stays one, here and in all that follows.
INLINE vec at_least(vec v, vec low) { return low > v ? low : v; }
INLINE vec at_most(vec v, vec high) { return high < v ? high : v; }
INLINE vec clamp(vec v, vec low, vec high) { return at_most(at_least(v, low), high); }

INLINE vec square_root(vec v) {
#if defined(__AVX512F__) && LANES == 16
  return _mm512_maskz_sqrt_ps(-1, v);
#elif defined(__AVX__) && LANES == 8
  return _mm256_sqrt_ps(v);
#else
  UNROLLED for (int i = 0; i < LANES; i++) v[i] = __builtin_sqrtf(v[i]);
  return v;
#endif
}

const float LOG2_E = 1.44269504f;
// 1.5 * 2^23 + 127: adding it leaves the exponent of a whole number in the low bits.
const float ROUNDER = 12583039.0f;

// A power of two, as `whole` * (1 + `rest`).
struct Power {
  vec whole, rest;

  __attribute__((always_inline)) vec plus(float term) const { return whole * (1 + rest) + term; }
  __attribute__((always_inline)) vec less_one() const { return whole * rest + (whole - 1); }
};

// 2^(n + r * unit), where `rounded` is ROUNDER + n, |r * unit| <= 1/2, and n is from -127, which
// gives 0, to 128, which gives infinity. The polynomial is the best of its degree, and within 1e-7.
INLINE Power power_of(vec rounded, vec r, double unit) {
  const double terms[] = {0.693146978, 0.24022242, 5.55073376e-2, 9.6715206e-3, 1.32647498e-3};
  auto term = [&](int i) __attribute__((always_inline)) {
    double scaled = terms[i];
    UNROLLED for (int k = 0; k <= i; k++) scaled *= unit;
    return (float)scaled;
  };
  const vec sum = (((r * term(4) + term(3)) * r + term(2)) * r + term(1)) * r + term(0);
  return {(vec)((uvec)rounded << 23), sum * r};
}

INLINE vec power_of_two(vec x) {
  const vec rounded = x + ROUNDER;
  return power_of(rounded, x - (rounded - ROUNDER), 1).plus(-0.0f);
}

// e^-x. It overflows to infinity. ln(2) comes in two parts, since a large x magnifies its rounding.
INLINE Power decay(vec x) {
  x = clamp(x, splat(-89.0f), splat(88.0f));
  const vec rounded = x * -LOG2_E + ROUNDER, n = rounded - ROUNDER;
  return power_of(rounded, x + n * 0.693359375f - n * 2.12194440e-4f, -1.4426950408889634);
}
