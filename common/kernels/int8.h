/* Products of 8-bit integers. int8.py has their twin, and says what is computed.
 *
 * A panel of weights is, for each run of SCALE_DEPTH inputs, [inputs / 4][PANEL][4] bytes and then PANEL scales.
 * Sums within a run are exact, so every processor gets the same ones.
 */
#pragma once
#include "product.h"

#ifndef SCALE_DEPTH
#define SCALE_DEPTH 64
#endif
#define MIXED 64 /* inputs that are rotated together */

#ifndef QUAD_DOT /* whether one instruction multiplies four pairs of bytes, of which the weights are unsigned */
#if !AMX && ((LANES == 16 && defined(__AVX512VNNI__)) || (LANES == 8 && defined(__AVXVNNI__)))
#define QUAD_DOT 1
#else
#define QUAD_DOT 0
#endif
#endif

#if AMX || QUAD_DOT
typedef int8_t level_t;
#else
typedef int16_t level_t; /* AVX2's product of bytes would saturate */
#endif

/* What packing must add to each weight. */
int weight_offset(void) { return QUAD_DOT ? 128 : 0; }

/* A quantized row is its levels, and then one of these for each run. */
typedef struct {
    float scale;
    int32_t first_sum; /* takes the weights' offset out again */
} RunScale;

INLINE long mixed_depth(long inputs) { return CEIL_DIV(inputs, MIXED) * MIXED; }
INLINE long int8_panel_bytes(long depth) { return (depth + CEIL_DIV(depth, SCALE_DEPTH) * sizeof(float)) * PANEL; }
INLINE long int8_row_bytes(long depth) { /* an odd number of cache lines, so that rows do not share cache sets */
    return 64 * (CEIL_DIV(depth * sizeof(level_t) + CEIL_DIV(depth, SCALE_DEPTH) * sizeof(RunScale), 64) | 1);
}

/* The Hadamard transform of MIXED values. */
INLINE void mix(floats v[MIXED / LANES]) {
    UNROLL for (int step = 1; step < LANES; step *= 2) {
        ints partners = lane_numbers() ^ step;
        floats signs = __builtin_convertvector(((lane_numbers() & step) != 0) | 1, floats);
        UNROLL for (int n = 0; n < MIXED / LANES; n++) v[n] = permuted(v[n], partners) + v[n] * signs;
    }
    UNROLL for (int step = 1; step < MIXED / LANES; step *= 2) {
        UNROLL for (int n = 0; n < MIXED / LANES; n++) {
            if (n & step) continue;
            floats sum = v[n] + v[n + step];
            v[n + step] = v[n] - v[n + step], v[n] = sum;
        }
    }
}

INLINE void store_levels(level_t *to, ints levels) {
    typedef level_t narrow __attribute__((vector_size(sizeof(level_t) * LANES), aligned(1), may_alias));
#if !AMX && !QUAD_DOT /* in the order and at the size that `add_products` takes */
    ints i = lane_numbers(), order = (i & ~3) | (i >> 1 & 1) | (i & 1) << 1, shifts = (i & 2) * 4;
    levels = (ints)((words)permuted((floats)levels, order) << (words)shifts);
#elif LANES == 16 && defined(__AVX512F__) /* gcc would narrow each lane by itself */
    *(narrow *)to = (narrow)_mm512_cvtepi32_epi8((__m512i)levels);
    return;
#endif
    *(narrow *)to = __builtin_convertvector(levels, narrow);
}

/* `x` has `width` elements, a multiple of 32. */
static void quantize(const input_t *x, long width, char *row) {
    long depth = mixed_depth(width);
    RunScale *scales = (RunScale *)(row + depth * sizeof(level_t));
    for (long start = 0; start < depth; start += SCALE_DEPTH) {
        int count = MIN(SCALE_DEPTH, depth - start) / LANES;
        floats run[SCALE_DEPTH / LANES], highs = splat(0), faults = splat(0), sums = splat(0);
        for (int first = 0; first < count; first += MIXED / LANES) {
            floats v[MIXED / LANES];
            UNROLL for (int n = 0; n < MIXED / LANES; n++) {
                long at = start + (first + n) * LANES;
                v[n] = at < width ? load_inputs(x + at) : splat(0);
            }
            mix(v);
            faults += v[0] * 0; /* a NaN or an infinity has spread to all, and must reach the result */
            UNROLL for (int n = 0; n < MIXED / LANES; n++)
                highs = larger(highs, (floats)((words)(run[first + n] = v[n]) & 0x7fffffff));
        }
        float high = MAX(largest(highs), 1e-20f), factor = 127 / high;
        for (int n = 0; n < count; n++) {
            floats shifted = run[n] * factor + 12582912.0f; /* adding 1.5 * 2^23 rounds to an integer */
            store_levels((level_t *)row + start + n * LANES, (ints)((words)shifted - 0x4b400000));
            if (QUAD_DOT) sums += shifted - 12582912.0f;
        }
        float scale = (high + faults[0]) / (sizeof(level_t) == 1 ? 127 : 127 * 256);
        *scales++ = (RunScale){scale, QUAD_DOT ? -128 * (int32_t)total(sums) : 0};
    }
}

INLINE void add_scaled(float *to, ints sums, const char *weight_scales, float scale) {
    AT(to) += __builtin_convertvector(sums, floats) * AT(weight_scales) * scale;
}

#if AMX
#include "int8_amx.h"
#else
#include "int8_tile.h"
#endif
