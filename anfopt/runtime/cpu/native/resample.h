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
  const Layer &layer = task.layer;
  const Box &box = task.box, read = picked(layer, box);
  const View input = locate(task, layer.input, read, LANES, 0);
  const View added = locate_residual(task), result = locate_result(task);
  const Sampling &deep = layer.samplings[0], &down = layer.samplings[1],
                 &across = layer.samplings[2];
  const i64 channels = layer.size[C], lanes = round_up(channels, LANES), here = 0;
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
      for (i64 x = 0; x < box.size[W]; x++) {
        const i64 *picks = across.picks + (box.at[W] + x) * across.taps, at[AXES] = {0, z, y, x, 0};
        const float *weights = across.shares + (box.at[W] + x) * across.taps;
        const float *more = added.data ? address(added, at) : nullptr;
        float *to = address(result, at);
        for (i64 c = 0; c < channels; c += LANES) {
          vec sum[1] = {load(mixed + (picks[0] - read.at[W]) * lanes + c) * weights[0]};
          for (i64 t = 1; t < across.taps; t++)
            sum[0] += load(mixed + (picks[t] - read.at[W]) * lanes + c) * weights[t];
          finish(sum, layer, {c, channels - c, more ? more + c : more, &here, to + c, &here});
        }
      }
    }
}
