/* Products of 8-bit integers in vector registers. */
#pragma once

INLINE ints add_dot(ints sum, ints weights, ints levels) {
#if QUAD_DOT && LANES == 16 && defined(__AVX512VNNI__)
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(levels));
#elif QUAD_DOT && LANES == 8 && defined(__AVXVNNI__)
    __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(levels));
#elif QUAD_DOT
    UNROLL for (int i = 0; i < 32; i += 8) sum += (weights >> i & 255) * ((ints)((words)levels << (24 - i)) >> 24);
#elif (LANES == 8 && defined(__AVX2__)) || (LANES == 16 && defined(__AVX512BW__))
    ints products;
    __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(weights), "v"(levels));
#else
    sum += ((ints)((words)weights << 16) >> 16) * ((ints)((words)levels << 16) >> 16) + (weights >> 16) * (levels >> 16);
#endif
    return sum;
}

/* Four steps along the depth. Without QUAD_DOT it multiplies pairs of 16 bits, in which either the weight or the
 * level is 256 times its value. Row r is at a[r / 3] + r % 3 * row_bytes. */
INLINE void add_products(const int rows, const int panels, ints sums[ROWS][4 * VECTORS], const char *const a[2],
                         long row_bytes, const char *const w[4]) {
    typedef int16_t pairs __attribute__((vector_size(4 * LANES), may_alias));
    typedef uint16_t unsigned_pairs __attribute__((vector_size(4 * LANES), may_alias));
    UNROLL for (int half = 0; half < (int)sizeof(level_t); half++) {
        ints column[4 * VECTORS];
        UNROLL for (int v = 0; v < panels * VECTORS; v++) {
            words bytes = *(const words *)(w[v / VECTORS] + v % VECTORS * sizeof(words));
            column[v] = QUAD_DOT ? (ints)bytes : half ? (ints)((pairs)bytes >> 8) : (ints)((unsigned_pairs)bytes << 8);
        }
        UNROLL for (int r = 0; r < rows; r++) {
            ints levels = (ints)(*(const word *)(a[r / 3] + r % 3 * row_bytes + 4 * half) + (words){0});
            UNROLL for (int v = 0; v < panels * VECTORS; v++) sums[r][v] = add_dot(sums[r][v], column[v], levels);
        }
        __asm__ volatile("" ::: "memory"); /* load the weights again: keeping them would spill a sum */
    }
}

INLINE void int8_tile(const int rows, const int panels, const char *a, const char *weights, long depth, float *out,
                      long out_stride, Upcoming *upcoming) {
    Upcoming next = *upcoming;
    long row_bytes = int8_row_bytes(depth);
    const char *triples[2] = {a, a + 3 * row_bytes}, *scales = a + depth * sizeof(level_t), *w[4];
    UNROLL for (int p = 0; p < panels; p++) w[p] = weights + p * int8_panel_bytes(depth);
    for (long done = 0; done < depth; done += SCALE_DEPTH, scales += sizeof(RunScale)) {
        ints sums[ROWS][4 * VECTORS];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < panels * VECTORS; v++)
                sums[r][v] = (QUAD_DOT ? ((const RunScale *)(scales + r * row_bytes))->first_sum : 0) + (ints){0};
        const char *end = w[0] + MIN(SCALE_DEPTH, depth - done) * PANEL;
        do {
            UNROLL for (int p = 0; p < panels; p++) __builtin_prefetch(w[p] + LEAD_BYTES);
            __builtin_prefetch(next.at += next.step_bytes, 0, 2);
            add_products(rows, panels, sums, triples, row_bytes, w);
            UNROLL for (int p = 0; p < panels; p++) ADVANCE(w[p], 4 * PANEL);
            UNROLL for (int i = 0; i < CEIL_DIV(rows, 3); i++) ADVANCE(triples[i], 4 * sizeof(level_t));
        } while (w[0] != end);
        UNROLL for (int r = 0; r < rows; r++) {
            float scale = ((const RunScale *)(scales + r * row_bytes))->scale;
            UNROLL for (int v = 0; v < panels * VECTORS; v++)
                add_scaled(out + r * out_stride + v * LANES, sums[r][v], w[v / VECTORS] + v % VECTORS * sizeof(floats), scale);
        }
        UNROLL for (int p = 0; p < panels; p++) {
            __builtin_prefetch(w[p] + LEAD_BYTES);
            ADVANCE(w[p], PANEL * sizeof(float));
        }
    }
    *upcoming = next;
}

/* out[rows, panels * PANEL] += quantized rows x panels of weights, for up to ROWS rows and a multiple of 4 panels. */
INLINE void multiply_int8(int rows, const char *a, const char *weights, long depth, int panels, float *out,
                          long out_stride, Upcoming *upcoming) {
#define INT8_CASE(n, width)                                                                                     \
    case n:                                                                                                     \
        for (int p = 0; p < panels; p += width)                                                                 \
            int8_tile(n, width, a, weights + p * int8_panel_bytes(depth), depth, out + p * PANEL, out_stride, upcoming); \
        break;
    switch (rows) {
        INT8_CASE(1, THIN_TILE_PANELS) INT8_CASE(2, THIN_TILE_PANELS) INT8_CASE(3, TILE_PANELS)
        INT8_CASE(4, TILE_PANELS) INT8_CASE(5, TILE_PANELS) INT8_CASE(6, TILE_PANELS)
    }
}
