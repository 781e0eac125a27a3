// What the kernels share: vector instructions, for AVX-512 and for AVX2.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

// An array stays in registers only if every loop over it is unrolled.
#define UNROLLED _Pragma("GCC unroll 8")
// For a loop whose rounds do not depend on each other.
#define SIMD _Pragma("omp simd")

namespace tally {

using Half = uint16_t;
constexpr int CACHE_LINE = 64;  // bytes

// Rows of float32, `stride` values apart.
struct Rows {
    float* at;
    size_t stride;

    float* operator[](size_t row) const { return at + row * stride; }
    Rows from(size_t row, size_t column) const { return {(*this)[row] + column, stride}; }
};

// A tile is the part of a result that is summed in registers: up to ROWS rows of two or three vectors.
#if defined(__AVX512F__)
constexpr int LANES = 16, ROWS = 8;
using Vector = __m512;
inline Vector load(const float* at) { return _mm512_loadu_ps(at); }
inline Vector load(const Half* at) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)at)); }
inline Vector load(const int8_t* at) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)at)));
}
inline void store(float* at, Vector value) { _mm512_storeu_ps(at, value); }
inline Vector maximum(Vector a, Vector b) { return _mm512_max_ps(a, b); }
inline Vector multiply_add(float x, Vector w, Vector sum) { return _mm512_fmadd_ps(_mm512_set1_ps(x), w, sum); }
#else
constexpr int LANES = 8, ROWS = 4;
using Vector = __m256;
inline Vector load(const float* at) { return _mm256_loadu_ps(at); }
inline Vector load(const Half* at) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)at)); }
inline Vector load(const int8_t* at) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)at)));
}
inline void store(float* at, Vector value) { _mm256_storeu_ps(at, value); }
inline Vector maximum(Vector a, Vector b) { return _mm256_max_ps(a, b); }
inline Vector multiply_add(float x, Vector w, Vector sum) { return _mm256_fmadd_ps(_mm256_set1_ps(x), w, sum); }
#endif

inline float total(Vector values) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += values[lane];
    return sum;
}

// e to the power of x, for x of at most 0. Below -60 it is 0, which keeps slow subnormal numbers out of later sums.
inline Vector exponential(Vector x) {
    using Integers = int32_t __attribute__((vector_size(sizeof(Vector))));
    // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to the whole number n, and leaves it in the lowest bits.
    const Vector rounded = x * 1.44269504f + 12582912.0f, n = rounded - 12582912.0f;
    // ln 2 is in two parts, so that the first product is exact.
    const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
    Vector series = r * (1.0f / 5040) + 1.0f / 720;  // Taylor's, which is within 6e-9 for such an r
    series = (((((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f) * r + 1.0f;
    const Vector power_of_two = (Vector)(((Integers)rounded + 127) << 23);
    return (Vector)(~(x < -60.0f) & (Integers)(series * power_of_two));
}

}  // namespace tally
