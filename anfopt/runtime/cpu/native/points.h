// Winograd's transforms along one axis: from inputs to their values at some points, and from the
// products there to outputs. packing.py transforms the weights at the same points.
#pragma once
#include "vectors.h"

// F(4, 3) interpolates at 0, +-A, +-B and infinity, which rounds less than +-1 and +-2 do.
const float A = 0.625f, B = 1.5f, AA = A * A, BB = B * B;

INLINE void to_points(const vec (&d)[1], vec (&t)[1]) { t[0] = d[0]; }

INLINE void to_points(const vec (&d)[4], vec (&t)[4]) {
  t[0] = d[0] - d[2], t[1] = d[1] + d[2], t[2] = d[2] - d[1], t[3] = d[3] - d[1];
}

INLINE void to_points(const vec (&d)[6], vec (&t)[6]) {
  vec even = d[4] - BB * d[2], odd = d[3] - BB * d[1];
  t[1] = even + A * odd, t[2] = even - A * odd;
  even = d[4] - AA * d[2], odd = d[3] - AA * d[1];
  t[3] = even + B * odd, t[4] = even - B * odd;
  t[0] = d[4] - (AA + BB) * d[2] + AA * BB * d[0];
  t[5] = d[5] - (AA + BB) * d[3] + AA * BB * d[1];
}

INLINE void from_points(const vec (&m)[1], vec (&y)[1]) { y[0] = m[0]; }

INLINE void from_points(const vec (&m)[4], vec (&y)[2]) {
  y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] + m[3];
}

INLINE void from_points(const vec (&m)[6], vec (&y)[4]) {
  vec near_sum = m[1] + m[2], near = m[1] - m[2], far_sum = m[3] + m[4], far = m[3] - m[4];
  y[0] = m[0] + near_sum + far_sum;
  y[1] = A * near + B * far;
  y[2] = AA * near_sum + BB * far_sum;
  y[3] = m[5] + AA * A * near + BB * B * far;
}

// F(4, 2) interpolates at +-B, +-A and infinity.
INLINE void to_points(const vec (&d)[5], vec (&t)[5]) {
  vec even = d[2] - AA * d[0], odd = d[3] - AA * d[1];
  t[0] = odd + B * even, t[1] = odd - B * even;
  even = d[2] - BB * d[0], odd = d[3] - BB * d[1];
  t[2] = odd + A * even, t[3] = odd - A * even;
  t[4] = d[4] - (AA + BB) * d[2] + AA * BB * d[0];
}

INLINE void from_points(const vec (&m)[5], vec (&y)[4]) {
  vec far_sum = m[0] + m[1], far = m[0] - m[1], near_sum = m[2] + m[3], near = m[2] - m[3];
  y[0] = near_sum + far_sum;
  y[1] = A * near + B * far;
  y[2] = AA * near_sum + BB * far_sum;
  y[3] = m[4] + AA * A * near + BB * B * far;
}

// F(4, 4) interpolates at plus and minus each of these, and at infinity.
constexpr float LONG_POINTS[] = {0.375f, 0.875f, 1.625f};

INLINE void to_points(const vec (&d)[7], vec (&t)[7]) {
  UNROLLED for (int i = 0; i < 3; i++) {
    const float p = LONG_POINTS[i], q = LONG_POINTS[(i + 1) % 3], r = LONG_POINTS[(i + 2) % 3];
    const float sum = q * q + r * r, product = q * q * r * r;
    const vec even = d[4] - sum * d[2] + product * d[0], odd = d[5] - sum * d[3] + product * d[1];
    t[2 * i] = odd + p * even, t[2 * i + 1] = odd - p * even;
    if (!i) t[6] = d[6] - sum * d[4] + product * d[2] - p * p * even;
  }
}

INLINE void from_points(const vec (&m)[7], vec (&y)[4]) {
  y[3] = m[6];
  UNROLLED for (int i = 0; i < 3; i++) {
    const float p = LONG_POINTS[i];
    const vec sum = m[2 * i] + m[2 * i + 1], difference = m[2 * i] - m[2 * i + 1];
    y[0] = i ? y[0] + sum : sum;
    y[1] = i ? y[1] + p * difference : p * difference;
    y[2] = i ? y[2] + p * p * sum : p * p * sum;
    y[3] += p * p * p * difference;
  }
}
