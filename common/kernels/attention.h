/* Attention of a few queries to one head's keys and values. */
#pragma once
#include "product.h"
#include "team.h"

#ifndef MAX_HEAD_DIM
#define MAX_HEAD_DIM 256
#endif

/* One head's keys and values: in each block, a panel of keys and head_dim / PANEL panels of values. */
typedef struct {
    weight_t *keys, *values;
    const int32_t *blocks;
    long block_stride;
    long joined_tokens; /* if not 0, each panel of values lies in one piece, with room for that many tokens */
    int head_dim; /* a multiple of PANEL */
} Head;

/* `key` and `value` have head_dim elements. */
static void store_token(const Head *head, int position, const float *key, const float *value) {
    long block = head->blocks[position / PANEL] * head->block_stride;
    long panel_stride = PANEL * (head->joined_tokens ?: PANEL);
    weight_t *keys = head->keys + block;
    weight_t *values = head->values + (head->joined_tokens ? position / PANEL * PANEL * PANEL : block);
    int slot = position % PANEL, dim = head->head_dim;
    if (slot == 0) { /* a former owner's NaN would survive a weight of zero */
        memset(keys, 0, PANEL * dim * sizeof(weight_t));
        for (int p = 0; p < dim / PANEL; p++) memset(values + p * panel_stride, 0, PANEL * PANEL * sizeof(weight_t));
    }
    weight_t rounded[MAX_HEAD_DIM];
    for (int d = 0; d < dim; d++) rounded[d] = to_weight(key[d]);
    for (int d = 0; d < dim; d += PAIR) memcpy(keys + d * PANEL + slot * PAIR, rounded + d, PAIR * sizeof(weight_t));
    for (int d = 0; d < dim; d += LANES) {
        words *to = (words *)(values + d / PANEL * panel_stride + in_panel(slot - slot % PAIR, d % PANEL));
        words bits = (words)AT(value + d);
        if (BFLOAT16) bits = slot % 2 ? ROUND_TO_BFLOAT16(bits) << 16 | (*to & 0xffff) : ROUND_TO_BFLOAT16(bits);
        *to = bits;
    }
}

/* Unnormalised softmax of the first `visible` scores, zero up to `padded`. Returns 1 / their sum. */
static float softmax(float *scores, int visible, int padded, float scale, input_t *weights) {
    for (int i = visible; i < padded; i++) scores[i] = -INFINITY;
    floats highs[4], sums = splat(0); /* several maxima, so that none waits for the last */
    int i = 0;
    UNROLL for (int n = 0; n < 4; n++) highs[n] = splat(-INFINITY);
    for (; i + 4 * LANES <= padded; i += 4 * LANES)
        UNROLL for (int n = 0; n < 4; n++) highs[n] = larger(highs[n], AT(scores + i + n * LANES));
    for (; i < padded; i += LANES) highs[0] = larger(highs[0], AT(scores + i));
    float high = largest(larger(larger(highs[0], highs[1]), larger(highs[2], highs[3])));
    _Pragma("GCC unroll 4") for (i = 0; i < padded; i += LANES) {
        floats e = decayed((AT(scores + i) - high) * (scale * LOG2_E));
        sums += e;
        store_inputs(weights + i, e);
    }
    return 1 / total(sums);
}

static __attribute__((noinline)) void multiply_paged(int rows, const input_t *a, long a_stride, const Matrix *b,
                                                     int panels, float *out, long out_stride) {
    multiply(rows, a, a_stride, b, panels, out, out_stride, NULL);
}

/* Attend with up to ROWS queries of `width` elements, of which the last sees the most tokens. `is_cold` says that
 * the head is in no cache yet. Of its `visible` tokens, a query passes over the first `hidden`, if that is given. */
static void attend(const Head *head, int rows, const float *const queries[], const int hidden[], const int visible[],
                   int width, float scale, int is_cold, float *const out[]) {
    int dim = head->head_dim, blocks = CEIL_DIV(visible[rows - 1], PANEL);
    long stride = input_stride(blocks * PANEL), block_bytes = PANEL * dim * sizeof(weight_t);
    float *scores = scratch(SCORES, 2 * ROWS * stride * sizeof(float)), norms[ROWS];
    input_t *weights = (input_t *)(scores + (PAIRED_DOT ? ROWS * stride : 0));
    _Alignas(64) input_t q[ROWS][MAX_HEAD_DIM];
    _Alignas(64) float sums[ROWS][MAX_HEAD_DIM];
    for (int r = 0; r < rows; r++) {
        for (int d = 0; d < width; d++) q[r][d] = to_input(queries[r][d]);
        for (int d = width; d < dim; d++) q[r][d] = 0;
    }
    /* When cold, reading keys fetches their values, and reading those fetches the keys of the pool's next head. */
    long to_values = (head->values - head->keys) * sizeof(weight_t);
    Matrix keys = {head->keys, head->blocks, NULL, head->block_stride, 0, dim, dim,
                   is_cold ? to_values : LEAD_BYTES};
    multiply_paged(rows, q[0], MAX_HEAD_DIM, &keys, blocks, scores, stride);
    for (int r = 0; r < rows; r++) {
        for (int i = 0; hidden && i < hidden[r]; i++) scores[r * stride + i] = -INFINITY;
        norms[r] = softmax(scores + r * stride, visible[r], blocks * PANEL, scale, weights + r * stride);
    }
    Matrix values = {head->values, NULL, head->blocks, PANEL * PANEL, head->block_stride, blocks * PANEL, PANEL,
                     is_cold ? block_bytes - to_values : LEAD_BYTES};
    if (head->joined_tokens)
        values = (Matrix){head->values, NULL, NULL, PANEL * head->joined_tokens, 0, values.depth, values.depth,
                          LEAD_BYTES};
    multiply_paged(rows, weights, stride, &values, dim / PANEL, sums[0], MAX_HEAD_DIM);
    for (int r = 0; r < rows; r++)
        for (int d = 0; d < width; d++) out[r][d] = sums[r][d] * norms[r];
}
