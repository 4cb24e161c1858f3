/* Products of 8-bit integers in Intel's matrix registers, which are used as in amx.h. */
#pragma once

INLINE void int8_tile(const int is_tall, int rows, const char *a, const char *w, long depth, float *out,
                      long out_stride, Upcoming *upcoming) {
    long row_bytes = int8_row_bytes(depth), right = int8_panel_bytes(depth);
    const char *scales = a + depth;
    _Alignas(64) int32_t sums[ROWS][2 * PANEL];
    for (long done = 0; done < depth; done += SCALE_DEPTH, scales += sizeof(RunScale), w += PANEL * sizeof(float)) {
        ZERO_TILE(0);
        ZERO_TILE(1);
        if (is_tall) ZERO_TILE(2);
        if (is_tall) ZERO_TILE(3);
        for (const char *end = a + MIN(SCALE_DEPTH, depth - done); a != end; a += 64, w += 64 * PANEL) {
            fetch(upcoming->at, upcoming->step_bytes * 16);
            upcoming->at += upcoming->step_bytes * 16;
            LOAD_TILE(4, a, row_bytes);
            STREAM_TILE(6, w, 64);
            ADD_INTEGER_PRODUCT(0, 4, 6);
            STREAM_TILE(7, w + right, 64);
            ADD_INTEGER_PRODUCT(1, 4, 7);
            if (is_tall) LOAD_TILE(5, a + TILE_ROWS * row_bytes, row_bytes);
            if (is_tall) ADD_INTEGER_PRODUCT(2, 5, 6);
            if (is_tall) ADD_INTEGER_PRODUCT(3, 5, 7);
        }
        STORE_TILE(0, sums[0], sizeof sums[0]);
        STORE_TILE(1, sums[0] + PANEL, sizeof sums[0]);
        if (is_tall) STORE_TILE(2, sums[TILE_ROWS], sizeof sums[0]);
        if (is_tall) STORE_TILE(3, sums[TILE_ROWS] + PANEL, sizeof sums[0]);
        for (int r = 0; r < rows; r++) {
            float scale = ((const RunScale *)(scales + r * row_bytes))->scale;
            UNROLL for (int p = 0; p < 2; p++)
                add_scaled(out + r * out_stride + p * PANEL, (ints)*(words *)(sums[r] + p * PANEL), w + p * right, scale);
        }
    }
}

/* out[rows, panels * PANEL] += quantized rows x panels of weights, for up to ROWS rows and a multiple of 4 panels. */
INLINE void multiply_int8(int rows, const char *a, const char *weights, long depth, int panels, float *out,
                          long out_stride, Upcoming *upcoming) {
    shape_tiles(rows, 32);
    for (int p = 0; p < panels; p += 2, weights += 2 * int8_panel_bytes(depth), out += 2 * PANEL) {
        if (rows > TILE_ROWS) int8_tile(1, rows, a, weights, depth, out, out_stride, upcoming);
        else int8_tile(0, rows, a, weights, depth, out, out_stride, upcoming);
    }
}
