// The pixels of a task's box, in blocks that fill the registers.
#pragma once
#include "layer.h"

// The offsets of something in the input, in what is added and in the result.
struct Offsets {
  i64 input, added, result;

  void add(const Offsets &step, i64 times) {
    input += times * step.input, added += times * step.added, result += times * step.result;
  }
};

const int MOST_PIXELS = 8; // of a block

struct Block {
  i64 input[MOST_PIXELS], added[MOST_PIXELS], result[MOST_PIXELS];

  void set(i64 p, const Offsets &at) {
    input[p] = at.input, added[p] = at.added, result[p] = at.result;
  }
};

// So many equal blocks, the first at `start` and each a `step` after the one before.
struct Span {
  const Block *block;
  Offsets start, step;
  i64 count;
};

struct Spans {
  const Span *first, *last;
  i64 blocks;

  const Span *begin() const { return first; }
  const Span *end() const { return last; }
};

// For the pixels that have their flag set, or all if there are no flags. Each row is a span, and
// what the rows leave over is gathered in blocks of its own. The last pixel fills the last of them.
static Spans list_spans(Task &task, const bool *flags, const View &input, const View &added,
                        const View &result, i64 unit) {
  const i64 *size = task.box.size, *stride = task.layer.stride;
  Offsets steps[C];
  for (int a = D; a < C; a++) steps[a] = {stride[a] * input.step[a], added.step[a], result.step[a]};
  const i64 whole = flags ? 0 : size[W] / unit, rows = size[D] * size[H];
  const i64 most_blocks = (rows * (size[W] - whole * unit) + unit - 1) / unit;
  Block *regular = task.take<Block>(most_blocks + 1), *block = regular + 1;
  Span *spans = task.take<Span>((whole ? rows : 0) + most_blocks), *span = spans;
  Offsets step = {}, last;
  for (i64 p = 0; p < unit; p++, step.add(steps[W], 1)) regular->set(p, step);
  i64 filled = 0;
  for (i64 z = 0; z < size[D]; z++)
    for (i64 y = 0; y < size[H]; y++) {
      Offsets at = {};
      at.add(steps[D], z), at.add(steps[H], y);
      if (whole) *span++ = {regular, at, step, whole};
      at.add(step, whole);
      for (i64 x = whole * unit; x < size[W]; x++, at.add(steps[W], 1)) {
        if (flags && !*flags++) continue;
        if (!filled) *span++ = {block, {}, step, 1};
        block->set(filled, last = at);
        if (++filled == unit) filled = 0, block++;
      }
    }
  for (; filled && filled < unit; filled++) block->set(filled, last);
  return {spans, span, whole ? rows * whole + most_blocks : span - spans};
}
