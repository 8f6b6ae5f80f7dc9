// Each channel's count, mean and sum of squared deviations: in two passes over each task's box
// while it is in the cache, and then merged in double precision. Sums need one pass.
#pragma once
#include "gather.h"

// The sums of (x - centre) and of its square over a box, for one vector of channels.
INLINE void deviations(const View &input, const i64 *size, i64 c, vec centre, vec &sum,
                       vec &squares) {
  sum = squares = (vec){};
  for (i64 z = 0; z < size[D]; z++)
    for (i64 y = 0; y < size[H]; y++)
      for (i64 first = 0; first < size[W]; first += 256) {
        const float *row = address(input, {0, z, y, 0, c});
        const i64 last = least(first + 256, size[W]);
        vec ones[4] = {}, twos[4] = {};
        for (i64 x = first; x < last; x += 4)
          UNROLLED for (int p = 0; p < 4; p++) {
            vec away = x + p < last ? load(row + (x + p) * input.step[W]) - centre : (vec){};
            ones[p] += away, twos[p] += away * away;
          }
        sum += (ones[0] + ones[1]) + (ones[2] + ones[3]);
        squares += (twos[0] + twos[1]) + (twos[2] + twos[3]);
      }
}

INLINE i64 partial_floats(const Layer &layer) { return 1 + 3 * round_up(layer.size[C], LANES); }

// Writes the count, and for each vector: a rough mean, and the two sums about it.
static void partial_moments(Task &task, float *partial) {
  const i64 *size = task.box.size;
  const View input = locate_input(task, task.box, LANES);
  const float count = *partial++ = size[D] * size[H] * size[W];
  for (i64 c = 0; c < size[C]; c += LANES, partial += 3 * LANES) {
    vec sum, squares;
    deviations(input, size, c, (vec){}, sum, squares);
    const vec centre = task.layer.kind == MOMENTS ? sum / count : (vec){};
    if (task.layer.kind == MOMENTS) deviations(input, size, c, centre, sum, squares);
    store(partial, centre), store(partial + LANES, sum), store(partial + 2 * LANES, squares);
  }
}

// Each sample has `tasks` partial results in a row. The three numbers of a channel lie along W.
static void merge_moments(const Layer &layer, const float *partials, i64 tasks,
                          const View &result) {
  for (i64 n = 0; n < layer.size[N]; n++)
    for (i64 c = 0; c < layer.size[C]; c++) {
      const i64 apart = partial_floats(layer), lane = 1 + c / LANES * 3 * LANES + c % LANES;
      const float *first = partials + n * tasks * apart, *end = first + tasks * apart;
      double count = 0, total = 0, spread = 0;
      for (const float *p = first; p < end; p += apart)
        count += p[0], total += (double)p[0] * p[lane] + p[lane + LANES];
      float *to = address(result, {n, 0, 0, 0, c});
      if (layer.kind == SUMS) {
        *to = total / layer.scale;
        continue;
      }
      const double mean = total / count;
      for (const float *p = first; p < end; p += apart) {
        const double away = p[lane] - mean;
        spread += p[lane + 2 * LANES] + away * (2 * p[lane + LANES] + p[0] * away);
      }
      to[0] = count, to[result.step[W]] = mean, to[2 * result.step[W]] = spread < 0 ? 0 : spread;
    }
}
