/* The operands of a product. tile.h and amx.h each offer ROWS, TILE_PANELS and `multiply` for them. */
#pragma once
#include "vectors.h"

#define PANEL 16 /* columns that are stored together, and tokens in a KV block */
#define LEAD_BYTES 1024

/* Where element (k, column) lies in a panel. */
INLINE long in_panel(long k, int column) { return k / PAIR * PAIR * PANEL + column * PAIR + k % PAIR; }

/* The right-hand side of a product. Its panels lie side by side and its slabs below each other;
 * either may be scattered by a block table, which is how attention reads paged KV in place. */
typedef struct {
    const weight_t *base;
    const int32_t *panel_table, *slab_table;
    long panel_stride, slab_stride;
    int depth, slab_depth; /* multiples of PANEL, and the first of the second */
    long lead_bytes;       /* from an element to the one that is prefetched with it; usually LEAD_BYTES */
} Matrix;

/* Memory that a later product needs. It is fetched a little at every step of this one, so that the two overlap. */
typedef struct {
    const char *at;
    long step_bytes;
} Upcoming;

/* Into the L2 cache, without waiting. */
INLINE void fetch(const void *from, long bytes) {
    for (long i = 0; i < bytes; i += 64) __builtin_prefetch((const char *)from + i, 0, 2);
}

/* A padded row length, so that the rows of a tile do not share cache sets. */
INLINE long input_stride(long width) { return CEIL_DIV(width, 32) * 32 + 32; }
