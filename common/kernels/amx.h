/* Products in Intel's matrix registers. Tiles 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 panels.
 *
 * Even a single row is multiplied here: vector registers would round its sums differently.
 */
#pragma once
#include "matrix.h"

#define ROWS 32
#define TILE_PANELS 2
#define TILE_ROWS 16

typedef struct {
    uint8_t palette, unused[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TileShapes;

#ifndef TILE_OP /* tests bring their own, for processors without AMX */
#include <sys/syscall.h>
#include <unistd.h>

/* Not the compiler's intrinsics, which do not tell it that they touch memory. */
#define TILE_OP(text, ...) __asm__ volatile(text ::__VA_ARGS__ : "memory")
#define SHAPE_TILES(shapes) TILE_OP("ldtilecfg %0", "m"(shapes))
#define RELEASE_TILES() TILE_OP("tilerelease")
#define ZERO_TILE(t) TILE_OP("tilezero %%tmm" #t)
#define LOAD_TILE(t, at, stride) TILE_OP("tileloadd (%0,%1,1), %%tmm" #t, "r"(at), "r"((long)(stride)))
#define STREAM_TILE(t, at, stride) TILE_OP("tileloaddt1 (%0,%1,1), %%tmm" #t, "r"(at), "r"((long)(stride)))
#define STORE_TILE(t, at, stride) TILE_OP("tilestored %%tmm" #t ", (%0,%1,1)", "r"(at), "r"((long)(stride)))
#define ADD_PRODUCT(sum, a, b) TILE_OP("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #sum)
#define ADD_INTEGER_PRODUCT(sum, a, b) TILE_OP("tdpbssd %%tmm" #b ", %%tmm" #a ", %%tmm" #sum)

INLINE int are_tiles_granted(void) {
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    return syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
}
#endif

static _Thread_local struct { int rows, step; } shaped;

/* For products of `rows` rows that advance by `step` along the depth. */
static void shape_tiles(int rows, int step) {
    if (shaped.rows == rows && shaped.step == step) return;
    shaped.rows = rows, shaped.step = step;
    int upper = MIN(rows, TILE_ROWS), lower = rows > TILE_ROWS ? rows - TILE_ROWS : 1;
    TileShapes shapes = {1, {0}, {64, 64, 64, 64, 2 * step, 2 * step, 64, 64},
                         {upper, upper, lower, lower, upper, lower, step / 2, step / 2}};
    SHAPE_TILES(shapes);
}

/* Other libraries on this thread shape the tiles too. */
INLINE void release_tiles(void) {
    RELEASE_TILES();
    shaped.rows = 0;
}

INLINE void tile(const int is_tall, const int is_wide, int step, const input_t *a, long a_stride, const Matrix *matrix,
                 int panel, float *out, long out_stride, Upcoming *upcoming) {
    Matrix b = *matrix;
    Upcoming next = upcoming ? *upcoming : (Upcoming){0};
    long left = (b.panel_table ? b.panel_table[panel] : panel) * b.panel_stride;
    long right = (b.panel_table ? b.panel_table[panel + is_wide] : panel + is_wide) * b.panel_stride;
    ZERO_TILE(0);
    if (is_wide) ZERO_TILE(1);
    if (is_tall) ZERO_TILE(2);
    if (is_tall && is_wide) ZERO_TILE(3);
    for (int slab = 0, done = 0; done < b.depth; slab++, done += b.slab_depth) {
        const weight_t *w = b.base + (b.slab_table ? b.slab_table[slab] * b.slab_stride : 0);
        for (const input_t *end = a + b.slab_depth; a != end; a += step, w += step * PANEL) {
            if (upcoming) {
                fetch(next.at, next.step_bytes * step / 2);
                next.at += next.step_bytes * step / 2;
            } else if (!is_tall) {
                fetch((const char *)(w + left) + b.lead_bytes, step * PANEL * sizeof(weight_t));
                if (is_wide) fetch((const char *)(w + right) + b.lead_bytes, step * PANEL * sizeof(weight_t));
            }
            LOAD_TILE(4, a, a_stride * sizeof(input_t));
            STREAM_TILE(6, w + left, 64);
            ADD_PRODUCT(0, 4, 6);
            if (is_wide) STREAM_TILE(7, w + right, 64);
            if (is_wide) ADD_PRODUCT(1, 4, 7);
            if (is_tall) LOAD_TILE(5, a + TILE_ROWS * a_stride, a_stride * sizeof(input_t));
            if (is_tall) ADD_PRODUCT(2, 5, 6);
            if (is_tall && is_wide) ADD_PRODUCT(3, 5, 7);
        }
    }
    if (upcoming) *upcoming = next;
    float *lower = out + TILE_ROWS * out_stride;
    STORE_TILE(0, out, out_stride * sizeof(float));
    if (is_wide) STORE_TILE(1, out + PANEL, out_stride * sizeof(float));
    if (is_tall) STORE_TILE(2, lower, out_stride * sizeof(float));
    if (is_tall && is_wide) STORE_TILE(3, lower + PANEL, out_stride * sizeof(float));
}

/* out[rows, panels * PANEL] = a[rows, depth] x panels of b, for up to ROWS rows. */
INLINE void multiply(int rows, const input_t *a, long a_stride, const Matrix *b, int panels, float *out,
                     long out_stride, Upcoming *upcoming) {
    int step = b->slab_depth % 32 ? 16 : 32;
    shape_tiles(rows, step);
#define TILE(is_tall, is_wide) tile(is_tall, is_wide, step, a, a_stride, b, p, out + p * PANEL, out_stride, upcoming)
    for (int p = 0; p < panels; p += 2) {
        if (rows > TILE_ROWS) p + 1 < panels ? TILE(1, 1) : TILE(1, 0);
        else p + 1 < panels ? TILE(0, 1) : TILE(0, 0);
    }
}
