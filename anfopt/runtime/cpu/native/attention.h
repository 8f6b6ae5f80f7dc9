// Attention that never holds all its scores: it takes keys a block at a time, and scales what it
// has summed whenever a query meets a larger score. Queries lie along the lanes, so a softmax adds
// whole vectors, and heads of few features waste none.
//
// The result has queries along W and features along C, and its other axes are those of the batch.
// The layer's tensors are the queries, the keys, the values, any factors of the scores that are the
// same for all keys, and from `terms` on whatever is added to them, with keys along C. Its window
// along W is all the keys.
#pragma once
#include <float.h>

#include "gather.h"
#include "product.h"

enum Attended { QUERIES = 1, KEYS, VALUES, FACTORS };

const int GROUP_VECTORS = 2, GROUP = GROUP_VECTORS * LANES; // queries that are computed together
const int KEY_BLOCK = 128; // their scores for this many keys stay in the first-level cache

// A number for each query of a group.
typedef vec Row[GROUP_VECTORS];

// A matrix, of which `rows` and `columns` may be read.
struct Matrix {
  float *data;
  i64 down, across, rows, columns;

  Matrix part(i64 row, i64 column) const {
    return {data + row * down + column * across, down, across, rows - row, columns - column};
  }

  // The start of a row. Lanes past its end hold zeros.
  __attribute__((always_inline)) vec start_of(i64 row) const {
    const float *from = data + row * down;
    if (across == 1) return load_some(from, columns);
    vec v = {};
    _Pragma("GCC unroll 1") for (int i = 0; i < least(columns, LANES); i++) v[i] = from[i * across];
    return v;
  }

  Matrix transposed() const { return {data, across, down, columns, rows}; }
};

// Adds the sum of some matrices, which have a row for each query, to a Row for each column. Rows
// are written in whole squares, and the last query is repeated to fill the group.
NOINLINE void add_transposed(const Matrix *matrices, i64 count, Row *to) {
  for (i64 column = 0; column < matrices->columns; column += LANES)
    for (int v = 0; v < GROUP_VECTORS; v++) {
      vec square[LANES] = {};
      for (i64 m = 0; m < count; m++) {
        const Matrix part = matrices[m].part(0, column);
        if (part.across == 1 && part.columns >= LANES && part.rows >= GROUP) {
          const float *from = part.data + v * LANES * part.down;
          UNROLLED for (int i = 0; i < LANES; i++, from += part.down) square[i] += load(from);
        } else {
          UNROLLED for (int i = 0; i < LANES; i++)
            square[i] += part.start_of(least(v * LANES + i, part.rows - 1));
        }
      }
      transpose(square);
      UNROLLED for (int i = 0; i < LANES; i++) to[column + i][v] += square[i];
    }
}

// The same for one matrix whose rows are adjacent, and fill the group.
INLINE void add_turned(const Matrix &matrix, Row *to) {
  for (i64 column = 0; column < matrix.columns; column++)
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v++)
      to[column][v] += load(matrix.data + column * matrix.across + v * LANES);
}

// The product of ROWS rows of a matrix and a Row for each of its columns, plus `kept` times what
// `to` holds, if there is such a factor.
template <int ROWS>
NOINLINE void multiply_rows(const Matrix &left, const Row *right, const Row *kept, Row *to) {
  vec sums[ROWS][GROUP_VECTORS] = {};
  const float *column = left.data;
  const i64 down = left.down, across = left.across;
  for (const Row *end = right + left.columns; right < end; right++, column += across)
    UNROLLED for (int r = 0; r < ROWS; r++) {
      const vec x = splat(column[r * down]);
      UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) sums[r][v] += x * (*right)[v];
    }
  if (kept)
    UNROLLED for (int r = 0; r < ROWS; r++)
      UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) sums[r][v] += to[r][v] * (*kept)[v];
  UNROLLED for (int r = 0; r < ROWS; r++)
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) to[r][v] = sums[r][v];
}

// The same for all rows, in parts that are as even as can be: a short one would leave the
// multipliers waiting.
template <int MOST = pixels_for(GROUP_VECTORS)>
static void multiply_matrix(Matrix left, const Row *right, const Row *kept, Row *to) {
  for (i64 parts = (left.rows + MOST - 1) / MOST; left.rows > parts * (MOST - 1); parts--) {
    multiply_rows<MOST>(left, right, kept, to);
    left = left.part(MOST, 0), to += MOST;
  }
  if constexpr (MOST > 1)
    if (left.rows) multiply_matrix<MOST - 1>(left, right, kept, to);
}

// What a group of queries has gathered from the keys so far.
struct Group {
  Row *queries, *sums; // one for each feature
  Row largest, total;  // of the scores, and of their shares
};

// Turns scores into shares, where the largest so far has 1. `kept` is what that leaves of the
// earlier ones. A share below the smallest normal float is 0.
NOINLINE void share_out(Row *scores, i64 keys, Group &group, Row &kept) {
  auto share = [](vec below) { return power_of_two(at_least(below * LOG2_E, splat(-127))); };
  Row largest[2], total = {};
  UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) largest[0][v] = largest[1][v] = group.largest[v];
  for (i64 k = 0; k < keys; k += 2)
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) {
      largest[0][v] = at_least(largest[0][v], scores[k][v]);
      largest[1][v] = at_least(largest[1][v], scores[least(k + 1, keys - 1)][v]);
    }
  UNROLLED for (int v = 0; v < GROUP_VECTORS; v++)
    largest[0][v] = at_least(largest[0][v], largest[1][v]);
  _Pragma("GCC unroll 2") for (i64 k = 0; k < keys; k++)
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v++)
      total[v] += scores[k][v] = share(scores[k][v] - largest[0][v]);
  UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) {
    kept[v] = share(group.largest[v] - largest[0][v]);
    group.largest[v] = largest[0][v], group.total[v] = group.total[v] * kept[v] + total[v];
  }
}

// Divides a group's sums by its total, and writes them with a row for each query.
NOINLINE void store_group(const Group &group, float least_total, const Matrix &to) {
  for (int v = 0; v < GROUP_VECTORS && v * LANES < to.rows; v++) {
    const vec unit = 1 / at_least(group.total[v], splat(least_total));
    for (i64 column = 0; column < to.columns; column += LANES) {
      const Matrix part = to.part(v * LANES, column);
      vec square[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) square[i] = group.sums[column + i][v] * unit;
      transpose(square);
      for (i64 i = 0; i < least(part.rows, LANES); i++)
        store_some(part.data + i * part.down, square[i], part.columns);
    }
  }
}

// The task's queries of the sample and head `at`.
static void attend(Task task, const i64 (&at)[AXES]) {
  const Layer &layer = task.layer;
  const i64 queries = task.box.size[W], keys = layer.kernel[W], features = layer.size[C];
  auto matrix = [&](i64 tensor, i64 first, i64 rows, i64 columns) {
    const View &view = task.tensors[tensor];
    float *data = address(view, {at[N], at[D], at[H], first, 0});
    return Matrix{data, view.step[W], view.step[C], rows, columns};
  };
  auto of_group = [&](i64 tensor, i64 g, i64 columns) {
    return matrix(tensor, at[W] + g * GROUP, queries - g * GROUP, columns);
  };
  auto zeros = [&](i64 rows) {
    const i64 count = round_up(rows, LANES);
    return (Row *)memset(task.take<Row>(count), 0, count * sizeof(Row));
  };

  const i64 count = (queries + GROUP - 1) / GROUP, terms = layer.tensors - layer.terms;
  Group *groups = task.take<Group>(count);
  Matrix *added = task.take<Matrix>(terms);
  Row *scores = task.take<Row>(KEY_BLOCK), kept;
  for (i64 g = 0; g < count; g++) {
    Group &group = groups[g] = {zeros(layer.depth), zeros(features), {}, {}};
    const Matrix own = of_group(QUERIES, g, layer.depth);
    add_transposed(&own, 1, group.queries);
    for (int v = 0; v < GROUP_VECTORS; v++) {
      vec scale = splat(layer.scale);
      for (i64 t = FACTORS; t < layer.terms; t++) {
        const Matrix factors = of_group(t, g, 1).transposed().part(0, v * LANES);
        if (factors.columns > 0)
          scale *= factors.across ? factors.start_of(0) : splat(*factors.data);
      }
      for (i64 f = 0; f < layer.depth; f++) group.queries[f][v] *= scale;
      group.largest[v] = splat(-FLT_MAX); // so that keys which are all hidden make no NaN
    }
  }
  for (i64 first = 0; first < keys; first += KEY_BLOCK)
    for (i64 g = 0, block = least(keys - first, KEY_BLOCK); g < count; g++) {
      multiply_matrix(matrix(KEYS, first, block, layer.depth), groups[g].queries, nullptr, scores);
      i64 others = 0;
      for (i64 t = 0; t < terms; t++) {
        const Matrix term = of_group(layer.terms + t, g, first + block).part(0, first);
        if (term.down == 1 && term.rows >= GROUP)
          add_turned(term, scores);
        else
          added[others++] = term;
      }
      if (others) add_transposed(added, others, scores);
      share_out(scores, block, groups[g], kept);
      const Matrix values = matrix(VALUES, first, block, features).transposed();
      multiply_matrix(values, scores, &kept, groups[g].sums);
    }
  for (i64 g = 0; g < count; g++) store_group(groups[g], layer.floor, of_group(0, g, features));
}

static void attention(Task &task) {
  const Box &box = task.box;
  for (i64 z = 0; z < box.size[D]; z++)
    for (i64 y = 0; y < box.size[H]; y++)
      attend(task, {box.at[N], box.at[D] + z, box.at[H] + y, box.at[W], 0});
}
