// What every kernel shares: vectors, the description of a layer, and its epilogue.
// The structures mirror those of abi.py, field for field, which the build asserts.
#pragma once
#include <setjmp.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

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
#define UNROLLED _Pragma("GCC unroll 16")

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef float unaligned __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));

enum Axis { N, D, H, W, C, AXES };
enum Kind { DIRECT, WINOGRAD, DEPTHWISE, MAXIMUM, COPY, ELEMENTWISE, MOMENTS, RESAMPLE };
enum Activation { NONE, CLAMP, LEAKY, SILU, HARDSWISH };
enum Status { DONE, NO_MEMORY, SHORT_SCRATCH };

template <class T> constexpr bool IS_INTEGER = false;
template <> constexpr bool IS_INTEGER<i64> = true;

// The box of an operand that starts `at`, and lies in a tensor of the call at `start`.
struct Piece {
  i64 tensor, at[AXES], start[AXES], size[AXES];
};

// A tensor that is never put together: its pieces cover it once.
struct Operand {
  i64 count, size[AXES];
  const Piece *pieces;
};

// Output channels that are computed together. They read input channels from `input` on, and a
// transposed convolution writes them `phase` away from the first pixel of a block. Where its
// stride does not divide its kernel, a phase `lacks` the first tap along the axes with these bits.
struct Panel {
  i64 input, channel, count, phase[C], lacks;
};

// A tensor lies `offset` bytes after the address in a `word` of the call. If it is `given`, its
// strides follow that word, and `step` says which belongs to each axis, if any does.
struct Slot {
  i64 word, offset, given, step[AXES];
};

// Row i of a result along one axis is the sum of rows picks[i][tap] times shares[i][tap].
struct Sampling {
  i64 taps;
  const i64 *picks;
  const float *shares;
};

struct Layer {
  i64 kind, tensors;
  i64 nanoseconds; // spent on it so far
  Operand input, residual;
  i64 size[AXES]; // of the result; in blocks of `spread` pixels for a transposed convolution
  i64 box[C];     // of one task
  i64 kernel[C], stride[C], dilation[C], pad[C], spread[C];
  i64 depth;   // input channels for each output channel
  i64 vectors; // in a panel
  i64 rows;    // of a Winograd tile
  i64 panel_count, task_panels, cached_panels;
  i64 scratch; // floats for each thread
  i64 terms;   // the tensor that holds each channel's mean, scale and shift along W, or 0
  const Panel *panels;
  const Sampling *samplings; // along D, H and W
  const float *weights, *bias, *slopes;
  const float *gains, *direct_weights; // for Winograd's guard, and for the tiles that it refuses
  i64 activation;
  float low, high;
};

struct View {
  float *data;
  i64 step[AXES];
};

struct Box {
  i64 at[AXES], size[AXES];
};

// One box of the result, for panels `first` up to `last`.
struct Task {
  const Layer &layer;
  const View *tensors; // the result, then those that pieces lie in
  Box box, next;       // `next` is likely to be this thread's next, and may be empty
  i64 first, last;
  float *scratch, *end;
  jmp_buf *escape; // kernels own nothing, so they can be left at any point

  template <class T> T *take(i64 count) {
    T *taken = (T *)scratch;
    scratch += (count * sizeof(T) + 63) / 64 * 16;
    if (scratch > end) longjmp(*escape, 1); // tasks.py has counted wrongly
    return taken;
  }
};

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 round_up(i64 n, i64 unit) { return (n + unit - 1) / unit * unit; }
INLINE vec splat(float x) { return x - (vec){}; }
INLINE void store(float *p, vec v) { *(unaligned *)p = v; }
INLINE vec load(const float *p) { return *(const unaligned *)p; }

INLINE void store_some(float *p, vec v, i64 count) {
  if (count >= LANES) return store(p, v);
  UNROLLED for (int i = 0; i < LANES - 1; i++) {
    if (i >= count) return;
    p[i] = v[i];
  }
}

// A NaN stays one, here and in every activation.
INLINE vec clamp(vec v, vec low, vec high) {
  v = low > v ? low : v;
  return high < v ? high : v;
}

INLINE vec leaky(vec v, vec slope) { return v > 0 ? v : v * slope; }

// e^x = 2^n e^r with |r| <= ln(2) / 2, by Taylor's series. It overflows to infinity.
INLINE vec exponential(vec x) {
  x = clamp(x, splat(-87.0f), splat(89.0f));
  const float shift = 12582912.0f; // 1.5 * 2^23: adding it leaves a whole number in the low bits
  vec shifted = x * 1.44269504f + shift, n = shifted - shift;
  vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  vec sum = r * (1.0f / 720) + 1.0f / 120;
  sum = ((((sum * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1) * r + 1;
  return sum * (vec)((((ivec)shifted + 127) & 255) << 23);
}

// Applies the layer's activation to vectors that all hold the channels at `slopes`.
template <int COUNT>
INLINE void activate(vec (&v)[COUNT], const Layer &layer, const float *slopes) {
  if (layer.activation == CLAMP) {
    vec low = splat(layer.low), high = splat(layer.high);
    UNROLLED for (int i = 0; i < COUNT; i++) v[i] = clamp(v[i], low, high);
  } else if (layer.activation == LEAKY) {
    vec slope = load(slopes);
    UNROLLED for (int i = 0; i < COUNT; i++) v[i] = leaky(v[i], slope);
  } else if (layer.activation == SILU) {
    UNROLLED for (int i = 0; i < COUNT; i++) v[i] = v[i] / (1 + exponential(-v[i]));
  } else if (layer.activation == HARDSWISH) {
    UNROLLED for (int i = 0; i < COUNT; i++) v[i] =
        v[i] * clamp(v[i] + 3, splat(0), splat(6)) * (1.0f / 6);
  }
}
