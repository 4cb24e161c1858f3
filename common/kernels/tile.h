/* Products in vector registers. */
#pragma once
#include "matrix.h"

#define VECTORS (PANEL / LANES)
#define ROWS 6
#define TILE_PANELS (LANES == 16 ? 4 : 1)
#define THIN_TILE_PANELS (LANES == 16 ? 4 : 2) /* one or two rows need more columns to hide latency */

/* The compiler would otherwise move sums from register to register, or put them off, and run out of registers. */
INLINE floats add_product(floats sum, floats a, floats b) {
#if defined(__FMA__) && (LANES == 8 || (LANES == 16 && defined(__AVX512F__)))
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

/* Two steps along the depth. Row r of the left-hand side is at a[r / 3] + r % 3 * a_stride. */
INLINE void accumulate(const int rows, const int panels, floats sums[ROWS][4 * VECTORS], const input_t *const a[2],
                       long a_stride, const weight_t *const w[4]) {
    floats column[4 * VECTORS];
#if PAIRED_DOT
    UNROLL for (int v = 0; v < panels * VECTORS; v++)
        column[v] = (floats)*(const words *)(w[v / VECTORS] + in_panel(0, v % VECTORS * LANES));
    UNROLL for (int r = 0; r < rows; r++) {
        words x = *(const word *)(a[r / 3] + r % 3 * a_stride) + (words){0};
        UNROLL for (int v = 0; v < panels * VECTORS; v++) sums[r][v] = paired_dot(sums[r][v], x, (words)column[v]);
    }
#else
    UNROLL for (int half = 0; half < 2; half++) {
        UNROLL for (int v = 0; v < panels * VECTORS; v++) {
            const weight_t *at = w[v / VECTORS] + in_panel(0, v % VECTORS * LANES);
#if BFLOAT16
            column[v] = half ? (floats)(*(const words *)at & 0xffff0000) : (floats)(*(const words *)at << 16);
#else
            column[v] = AT(at + half * PANEL);
#endif
        }
        UNROLL for (int r = 0; r < rows; r++) {
            floats x = splat(a[r / 3][r % 3 * a_stride + half]);
            UNROLL for (int v = 0; v < panels * VECTORS; v++) sums[r][v] = add_product(sums[r][v], x, column[v]);
        }
        __asm__ volatile("" ::: "memory"); /* load the pair again: keeping it would spill a sum */
    }
#endif
}

/* Hides how a pointer moves. The compiler would otherwise keep one for each row and half, and spill them. */
#define ADVANCE(pointer, count) __asm__("" : "=r"(pointer) : "0"(pointer + (count)))

INLINE void tile(const int rows, const int panels, const input_t *a, long a_stride, const Matrix *b, int panel,
                 float *out, long out_stride, Upcoming *upcoming) {
    Upcoming next = upcoming ? *upcoming : (Upcoming){0};
    const input_t *triples[2] = {a, a + 3 * a_stride};
    long lead_bytes = b->lead_bytes;
    floats sums[ROWS][4 * VECTORS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < panels * VECTORS; v++) sums[r][v] = splat(0);
    for (int slab = 0, done = 0; done < b->depth; slab++, done += b->slab_depth) {
        const weight_t *w[4], *base = b->base + (b->slab_table ? b->slab_table[slab] * b->slab_stride : 0);
        UNROLL for (int p = 0; p < panels; p++)
            w[p] = base + (b->panel_table ? b->panel_table[panel + p] : panel + p) * b->panel_stride;
        const input_t *end = triples[0] + b->slab_depth;
        do {
            UNROLL for (int p = 0; p < panels; p++) __builtin_prefetch((const char *)w[p] + lead_bytes);
            if (upcoming) __builtin_prefetch(next.at += next.step_bytes, 0, 2);
            accumulate(rows, panels, sums, triples, a_stride, w);
            UNROLL for (int p = 0; p < panels; p++) ADVANCE(w[p], 2 * PANEL);
            UNROLL for (int i = 0; i < CEIL_DIV(rows, 3); i++) ADVANCE(triples[i], 2);
        } while (triples[0] != end);
    }
    if (upcoming) *upcoming = next;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < panels * VECTORS; v++) AT(out + r * out_stride + v * LANES) = sums[r][v];
}

/* out[rows, panels * PANEL] = a[rows, depth] x panels of b, for up to ROWS rows. */
INLINE void multiply(int rows, const input_t *a, long a_stride, const Matrix *b, int panels, float *out,
                     long out_stride, Upcoming *upcoming) {
    int p = 0;
#define TILE(n, width) tile(n, width, a, a_stride, b, p, out + p * PANEL, out_stride, upcoming)
#define CASE(n, width)                                          \
    case n:                                                     \
        for (; p + width <= panels; p += width) TILE(n, width); \
        for (; width > 1 && p < panels; p++) TILE(n, 1);        \
        break;
    switch (rows) {
        CASE(1, THIN_TILE_PANELS) CASE(2, THIN_TILE_PANELS) CASE(3, TILE_PANELS)
        CASE(4, TILE_PANELS) CASE(5, TILE_PANELS) CASE(6, TILE_PANELS)
    }
}
