// Resizing of any kind: along each axis, a row of the result is a weighted sum of rows of the
// input.
#pragma once
#include "epilogue.h"
#include "gather.h"

// The input rows that a box of the result reads. Picks never decrease.
static Box picked(const Layer &layer, Box box) {
  for (int a = D; a < C; a++) {
    const Sampling &axis = layer.samplings[a - D];
    const i64 last = axis.picks[(box.at[a] + box.size[a]) * axis.taps - 1];
    box.at[a] = axis.picks[box.at[a] * axis.taps];
    box.size[a] = last + 1 - box.at[a];
  }
  return box;
}

// Each row of the result is first mixed along D and H, at the input's width, and then along W.
static void resample(Task &task) {
  const int PIXELS = 4;
  const Layer &layer = task.layer;
  const Box &box = task.box, read = picked(layer, box);
  const View input = locate(task, layer.input, read, LANES, 0);
  const View added = locate_residual(task), result = locate_result(task);
  const Sampling &deep = layer.samplings[0], &down = layer.samplings[1],
                 &across = layer.samplings[2];
  const i64 channels = layer.size[C], lanes = round_up(channels, LANES);
  float *mixed = task.take<float>(read.size[W] * lanes);
  for (i64 z = 0; z < box.size[D]; z++)
    for (i64 y = 0; y < box.size[H]; y++) {
      const float *rows[16];
      float shares[16];
      int count = 0;
      for (i64 i = (box.at[D] + z) * deep.taps; i < (box.at[D] + z + 1) * deep.taps; i++)
        for (i64 j = (box.at[H] + y) * down.taps; j < (box.at[H] + y + 1) * down.taps; j++) {
          rows[count] =
              address(input, {0, deep.picks[i] - read.at[D], down.picks[j] - read.at[H], 0, 0});
          shares[count++] = deep.shares[i] * down.shares[j];
        }
      for (i64 x = 0; x < read.size[W]; x++)
        for (i64 c = 0, at = x * input.step[W]; c < channels; c += LANES, at += LANES) {
          vec sum = load(rows[0] + at) * shares[0];
          for (int r = 1; r < count; r++) sum += load(rows[r] + at) * shares[r];
          store(mixed + x * lanes + c, sum);
        }
      const float *more = added.data ? address(added, {0, z, y, 0, 0}) : nullptr;
      float *row = address(result, {0, z, y, 0, 0});
      for (i64 x = 0; x < box.size[W]; x += PIXELS) {
        i64 firsts[PIXELS], added_at[PIXELS], result_at[PIXELS];
        UNROLLED for (int p = 0; p < PIXELS; p++) {
          const i64 column = least(x + p, box.size[W] - 1);
          firsts[p] = (box.at[W] + column) * across.taps;
          added_at[p] = column * added.step[W], result_at[p] = column * result.step[W];
        }
        for (Outlet to = {0, channels, more, added_at, row, result_at}; to.count > 0;
             to.advance()) {
          const float *from = mixed - read.at[W] * lanes + to.lane;
          auto term = [&](i64 tap) __attribute__((always_inline)) {
            return load(from + across.picks[tap] * lanes) * across.shares[tap];
          };
          vec sums[PIXELS];
          UNROLLED for (int p = 0; p < PIXELS; p++) sums[p] = term(firsts[p]);
          for (i64 t = 1; t < across.taps; t++)
            UNROLLED for (int p = 0; p < PIXELS; p++) sums[p] += term(firsts[p] + t);
          finish(sums, layer, to);
        }
      }
    }
}
