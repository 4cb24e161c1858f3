/* Vectors and element types. Tests set LANES, AMX and the kinds of _DOT to run other processors' code paths here. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#ifdef __AVX2__
#include <immintrin.h>
#endif
#ifndef PAIRED_DOT /* whether one instruction multiplies two pairs of bfloat16 */
#if BFLOAT16 && defined(__AVX512BF16__) && LANES == 16
#define PAIRED_DOT 1
#else
#define PAIRED_DOT 0
#endif
#endif

#ifndef AMX
#if PAIRED_DOT && defined(__AMX_BF16__) && defined(__linux__)
#define AMX 1
#else
#define AMX 0
#endif
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint32_t __attribute__((aligned(2), may_alias)) word;
#define AT(pointer) (*(floats *)(pointer))

INLINE floats splat(float x) { return x - (floats){0}; }

/* 0, 1, 2 and so on. Of a vector that is filled lane by lane, gcc makes an instruction for each lane. */
INLINE ints lane_numbers(void) {
    static const uint32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ints)*(const words *)numbers;
}

INLINE floats larger(floats a, floats b) { /* b if either is NaN */
#if LANES == 16 && defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif LANES == 8 && defined(__AVX2__)
    return _mm256_max_ps(a, b);
#else
    return (floats)(((a > b) & (ints)a) | (~(a > b) & (ints)b));
#endif
}

INLINE floats permuted(floats v, ints order) {
#ifdef __clang__
    floats result;
    UNROLL for (int i = 0; i < LANES; i++) result[i] = v[order[i]];
    return result;
#else
    return __builtin_shuffle(v, order);
#endif
}

/* Across the lanes, by halves: a chain through all of them would take longer than a short row does. */
#define FOLD(combine)                                                      \
    UNROLL for (int step = 1; step < LANES; step *= 2) {                   \
        floats other;                                                      \
        UNROLL for (int i = 0; i < LANES; i++) other[i] = v[i ^ step];     \
        v = combine;                                                       \
    }                                                                      \
    return v[0];
INLINE float total(floats v) { FOLD(v + other) }
INLINE float largest(floats v) { FOLD(larger(v, other)) }

#define LOG2_E 1.44269504f

/* 2^r for |r| <= 1/2. The series stops where the dtype's precision does. */
INLINE floats series(floats r) {
    floats tail = splat(9.61812911e-3f);
    if (!BFLOAT16) tail += r * (1.33335581e-3f + r * 1.54035304e-4f);
    return 1.0f + r * (0.693147181f + r * (0.240226507f + r * (5.55041087e-2f + r * tail)));
}

/* 2^x for |x| < 126. */
INLINE floats power_of_two(floats x) {
    floats shifted = x + (12582912.0f + 127); /* adding 1.5 * 2^23 rounds to an integer; 127 is the exponent's bias */
    return series(x - (shifted - (12582912.0f + 127))) * (floats)((words)shifted << 23);
}

/* 2^x for x <= 0, and exactly zero long before it would be subnormal, which is slow. */
INLINE floats decayed(floats x) {
#if LANES == 16 && defined(__AVX512DQ__)
    floats r = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-80), _CMP_NLT_UQ), series(r), x - r);
#else
    return (floats)((ints)power_of_two(x) & ~(x < -80.0f));
#endif
}

/* x * sigmoid(gate). The gate is bounded so that the result is never subnormal, which is slow. */
INLINE floats gated(floats x, floats gate) {
    return x / (1.0f + power_of_two(larger(splat(-60), larger(splat(-40), gate) * -LOG2_E)));
}

/* ---- Element types: weight_t is stored (weights and KV), input_t is multiplied with it. ---- */

#define ROUND_TO_BFLOAT16(bits) (((bits) + 0x7fff + (((bits) >> 16) & 1)) >> 16)

#if BFLOAT16
typedef uint16_t weight_t;
#define PAIR 2
INLINE weight_t to_weight(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return ROUND_TO_BFLOAT16(bits);
}
#else
typedef float weight_t;
#define PAIR 1
INLINE weight_t to_weight(float x) { return x; }
#endif

#if PAIRED_DOT
typedef uint16_t input_t;
INLINE input_t to_input(float x) { return to_weight(x); }
INLINE void store_inputs(input_t *to, floats v) {
#if defined(__AVX512BF16__) && LANES == 16
    *(halves *)to = (halves)_mm512_cvtneps_pbh(v);
#else
    *(halves *)to = __builtin_convertvector(ROUND_TO_BFLOAT16((words)v), halves);
#endif
}
INLINE floats load_inputs(const input_t *from) {
#if defined(__AVX512F__) && LANES == 16
    return (floats)((words)_mm512_cvtepu16_epi32((__m256i)*(halves *)from) << 16);
#else
    return (floats)(__builtin_convertvector(*(halves *)from, words) << 16);
#endif
}
INLINE floats paired_dot(floats sum, words a, words b) {
#if defined(__AVX512BF16__) && LANES == 16
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    sum += (floats)(a & 0xffff0000) * (floats)(b & 0xffff0000);
    return sum + (floats)(a << 16) * (floats)(b << 16);
#endif
}
#else
typedef float input_t;
INLINE input_t to_input(float x) { return x; }
INLINE void store_inputs(input_t *to, floats v) { AT(to) = v; }
INLINE floats load_inputs(const input_t *from) { return AT(from); }
#endif
