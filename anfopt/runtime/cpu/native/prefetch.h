// Asks for memory a few lines at a time while the multipliers are busy, so that the phases which
// only move data find it in the cache.
#pragma once
#include "gather.h"
#include "product.h"

struct Prefetcher {
  static const int MOST_ROWS = 160, LINE = 16;
  const float *starts[MOST_ROWS], *ends[MOST_ROWS];
  i64 rows = 0, row = 0, lines = 0, pace = 0;

  void add(const float *start, i64 floats) {
    if (rows == MOST_ROWS) return;
    starts[rows] = start, ends[rows++] = start + floats;
    lines += floats / LINE + 1;
  }

  void add(const Task &task, const Operand &operand, const Box &box) {
    const int halves = task.layer.type != FLOAT32; // a shift, from elements to floats
    Box part;
    for (i64 i = 0; i < operand.count; i++) {
      if (!overlap(operand.pieces[i], box, part)) continue;
      const View &view = task.tensors[operand.pieces[i].tensor];
      const i64 start = start_of(operand.pieces[i], view, part);
      for (i64 z = 0; z < part.size[D] && view.step[C] == 1; z++)
        for (i64 y = 0; y < part.size[H]; y++)
          add(view.data + ((start + z * view.step[D] + y * view.step[H]) >> halves),
              part.size[W] * view.step[W] >> halves);
    }
  }

  // Over so many products, of so many steps each. Rows end within a product, so it hurries a
  // little.
  void spread_over(i64 products, i64 steps) {
    pace = least(80 * lines / (products * steps) + 8, 64);
  }

  __attribute__((always_inline)) Foresight next(i64 steps) {
    if (row == rows) return {(const char *)this, 0};
    const Foresight coming = {(const char *)starts[row], pace};
    starts[row] += steps * pace / 4;
    row += starts[row] >= ends[row];
    return coming;
  }
};
