// What every kernel shares: the description of a layer and of a task.
// The structures mirror those of abi.py, field for field, which the build asserts.
#pragma once
#include <setjmp.h>
#include <stddef.h>
#include <stdlib.h>

#include "vectors.h"

enum Axis { N, D, H, W, C, AXES };
enum Kind {
  DIRECT,
  WINOGRAD,
  DEPTHWISE,
  MAXIMUM,
  COPY,
  ELEMENTWISE,
  MOMENTS,
  RESAMPLE,
  NORM,
  ATTENTION,
  SUMS
};
enum Activation {
  NONE,
  CLAMP,
  LEAKY,
  SILU,
  HARDSWISH,
  SIGMOID,
  GELU,
  TANH_GELU,
  TANH,
  ELU,
  MISH,
  HARDSIGMOID,
  SQUARE
};
enum Type { FLOAT32, BFLOAT16, FLOAT16 };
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

// A tensor lies `offset` bytes after the address in a `word` of the call. An axis with a `dim` of
// -1 moves by its `step`, and another by that many times one of the strides that follow the word.
struct Slot {
  i64 word, offset, dim[AXES], step[AXES];
};

// Row i of a result along one axis is the sum of rows picks[i][tap] times shares[i][tap].
struct Sampling {
  i64 taps;
  const i64 *picks;
  const float *shares;
};

struct Layer {
  i64 kind, tensors;
  i64 type;        // of its operands and its result; terms and moments are float32
  i64 nanoseconds; // spent on it so far
  i64 overlaps;    // whether it may begin before the layer in front of it ends
  Operand input, residual;
  i64 size[AXES]; // of the result; in blocks of `spread` pixels for a transposed convolution
  i64 box[C];     // of one task
  i64 parted;     // the axis along which threads share the tasks out
  i64 kernel[C], stride[C], dilation[C], pad[C], spread[C];
  i64 depth;   // input channels for each output channel
  i64 vectors; // in a panel
  i64 fold;    // input channels that lie side by side in a panel's vector
  i64 rows;    // of a Winograd tile
  i64 panel_count, task_panels, cached_panels;
  i64 scratch; // floats for each thread
  i64 terms;   // the first of the last tensors, which are a norm's terms or added to scores
  const Panel *panels;
  const Sampling *samplings; // along D, H and W
  const float *weights, *bias;
  const float *gains, *direct_weights; // for Winograd's guard, and for the tiles that it refuses
  const float *shifts, *scales, *offsets, *slopes; // of the epilogue, for each channel
  i64 activation, adds_last;
  i64 multiplies;  // by the residual, instead of adding it
  i64 divides;     // by the scales, instead of multiplying
  i64 is_long;     // whether the epilogue is more than an addition and then CLAMP or LEAKY
  i64 centres;     // whether a norm subtracts the mean
  float low, high; // of CLAMP
  float scale;     // of attention's scores; or what sums are divided by
  float epsilon;   // under a norm's root
  float floor;     // the least that a norm or attention divides by
};

// Layers that run in order. Each has a slot for each of its tensors, and they count their words
// from this `word` on.
struct Call {
  Layer *layers;
  i64 count;
  const Slot *slots;
  i64 word;
};

// Steps count elements, also where `data` stands for the address of a half type.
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
  i64 first, last, next_first;
  bool repeats; // the box of this thread's last task, whose scratch it finds as that left it
  float *scratch, *end;
  jmp_buf *escape; // kernels own nothing, so they can be left at any point

  template <class T> T *take(i64 count) {
    T *taken = (T *)scratch;
    scratch += (count * sizeof(T) + 63) / 64 * 16;
    if (scratch > end) longjmp(*escape, 1); // costs.py has counted wrongly
    return taken;
  }
};
