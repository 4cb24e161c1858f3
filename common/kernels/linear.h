/* Linear layers, with the norm before them and the activation or residual sum after them. */
#pragma once
#include "int8.h"
#include "team.h"

#define GROUP 4 /* panels in one task */
#define BAND_BYTES ((AMX ? 800 : 400) << 10)
#define MIN_BAND_TILES (AMX ? 4 : 11)  /* or the weights would be read too often */
#define MAX_BAND_TILES (AMX ? 16 : 22) /* or tasks would be too long */
#define OWN_ROWS 96 /* with so many for each thread, reading all weights costs less than reading the others' rows */

typedef struct {
    const char *weight; /* whole groups of panels: [depth / PAIR][PANEL][PAIR] of weight_t, or as in int8.h */
    const float *bias;  /* padded likewise, or null */
    int32_t inputs, outputs, is_int8;
} Linear;

/* LayerNorm with a bias, RMSNorm without one, and nothing without a weight. */
typedef struct {
    const float *weight, *bias;
    float epsilon;
} Norm;

/* Rows of floats, which are normalised and staged on the way in, or else rows that are staged already. */
typedef struct {
    const float *floats;
    Norm norm;
    const input_t *staged;
} Input;

/* STORE and ADD write floats. An activation writes staged rows, since only another product reads them. */
enum Epilogue { STORE, ADD, GELU_TANH, SWIGLU };

INLINE long depth_of(long inputs) { return CEIL_DIV(inputs, 32) * 32; }

INLINE float mean(const float *x, int width) {
    floats sums = splat(0);
    int i = 0;
    for (; i + LANES <= width; i += LANES) sums += AT(x + i);
    float sum = total(sums);
    for (; i < width; i++) sum += x[i];
    return sum / width;
}

INLINE float inverse_rms(const float *x, int width, float centre, float epsilon) {
    floats squares = splat(0);
    int i = 0;
    for (; i + LANES <= width; i += LANES) squares += (AT(x + i) - centre) * (AT(x + i) - centre);
    float sum = total(squares);
    for (; i < width; i++) sum += (x[i] - centre) * (x[i] - centre);
    return 1 / sqrtf(sum / width + epsilon);
}

/* Normalise one row, and give it the type that is multiplied. */
static void stage(const float *x, int width, Norm norm, input_t *to) {
    float centre = norm.bias ? mean(x, width) : 0;
    float scale = norm.weight ? inverse_rms(x, width, centre, norm.epsilon) : 1;
    int i = 0;
    for (; i + LANES <= width; i += LANES) {
        floats v = AT(x + i);
        if (norm.weight) v = (v - centre) * scale * AT(norm.weight + i);
        if (norm.bias) v += AT(norm.bias + i);
        store_inputs(to + i, v);
    }
    for (; i < width; i++) {
        float v = norm.weight ? (x[i] - centre) * scale * norm.weight[i] : x[i];
        to[i] = to_input(norm.bias ? v + norm.bias[i] : v);
    }
    for (; i < depth_of(width); i++) to[i] = 0;
}

/* Write the sums of one row and group. For SWIGLU, gate and up panels alternate, and half as many come out. */
INLINE void activate_row(enum Epilogue epilogue, const float *sums, input_t *to) {
    for (int c = 0; epilogue == SWIGLU && c < GROUP * PANEL / 2; c += LANES) {
        const float *gate = sums + c / PANEL * 2 * PANEL + c % PANEL;
        store_inputs(to + c, gated(AT(gate), AT(gate)) * AT(gate + PANEL));
    }
    for (int c = 0; epilogue == GELU_TANH && c < GROUP * PANEL; c += LANES) {
        floats x = AT(sums + c);
        store_inputs(to + c, gated(x, x * (1.59576912f + 0.0713548163f * x * x)));
    }
}

INLINE void write_row(enum Epilogue epilogue, const float *sums, int count, float *to) {
    int c = 0;
    for (; epilogue == STORE && c + LANES <= count; c += LANES) AT(to + c) = AT(sums + c);
    for (; epilogue == ADD && c + LANES <= count; c += LANES) AT(to + c) += AT(sums + c);
    for (; c < count; c++) to[c] = epilogue == ADD ? sums[c] + to[c] : sums[c];
}

/* A task is a band of rows times a group of panels. A band stays in the L2 cache while the weights pass by. */
typedef struct {
    long depth, row_bytes, group_bytes, groups, band_rows, tasks;
} Split;

static Split split(const Linear *layer, long rows, int threads) {
    long depth = depth_of(layer->inputs), groups = CEIL_DIV(layer->outputs, GROUP * PANEL);
    long row_bytes = input_stride(depth) * sizeof(input_t), panel_bytes = depth * PANEL * sizeof(weight_t);
    if (layer->is_int8) depth = mixed_depth(depth), row_bytes = int8_row_bytes(depth), panel_bytes = int8_panel_bytes(depth);
    long fitting = BAND_BYTES / (row_bytes * ROWS), tiles = CEIL_DIV(MAX(rows, 1), ROWS);
    long bands = CEIL_DIV(tiles, MAX(MIN_BAND_TILES, MIN(MAX_BAND_TILES, fitting)));
    if (rows >= threads * OWN_ROWS) bands = CEIL_DIV(bands, threads) * threads;
    long band_rows = CEIL_DIV(tiles, bands) * ROWS;
    return (Split){depth, row_bytes, GROUP * panel_bytes, groups, band_rows, groups * CEIL_DIV(rows, band_rows)};
}

INLINE const char *task_weights(const Linear *layer, Split split, long task) {
    return layer->weight + task % split.groups * split.group_bytes;
}

static __attribute__((noinline, nonnull)) void multiply_group(int rows, const char *a, const char *weights, int depth,
                                                              float *out, Upcoming *upcoming) {
    Matrix b = {(const weight_t *)weights, NULL, NULL, (long)depth * PANEL, 0, depth, depth, LEAD_BYTES};
    multiply(rows, (const input_t *)a, input_stride(depth), &b, GROUP, out, GROUP * PANEL, upcoming);
}

static __attribute__((noinline, nonnull)) void multiply_int8_group(int rows, const char *a, const char *weights,
                                                                   int depth, float *out, Upcoming *upcoming) {
    memset(out, 0, rows * GROUP * PANEL * sizeof(float));
    multiply_int8(rows, a, weights, depth, GROUP, out, GROUP * PANEL, upcoming);
}

/* A band's rows as the product takes them. Each thread makes its own copy, so there is no phase to wait for. */
static const char *stage_band(Input x, const Linear *layer, Split split, long first, long count) {
    long stride = input_stride(layer->inputs);
    if (x.staged && !layer->is_int8) return (const char *)(x.staged + first * stride);
    char *band = scratch(STAGED, split.band_rows * split.row_bytes + stride * sizeof(input_t));
    for (long r = 0; r < count; r++) {
        input_t *row = (input_t *)(band + (layer->is_int8 ? split.band_rows : r) * split.row_bytes);
        if (!x.staged) stage(x.floats + (first + r) * layer->inputs, layer->inputs, x.norm, row);
        if (!layer->is_int8) continue;
        quantize(x.staged ? x.staged + (first + r) * stride : row, depth_of(layer->inputs), band + r * split.row_bytes);
    }
    return band;
}

/* out = epilogue(x * layer). `following` is the layer that these rows meet next: its weights are prefetched, and
 * an activation's rows are staged for it. */
static void linear(Worker *worker, Input x, long rows, const Linear *layer, enum Epilogue epilogue, void *out,
                   const Linear *following) {
    Split own = split(layer, rows, worker->threads), next = split(following, rows, worker->threads);
    int activates = epilogue == GELU_TANH || epilogue == SWIGLU;
    long staged_row = -1;
    long row_bytes = activates ? input_stride(following->inputs) * sizeof(input_t) : layer->outputs * sizeof(float);
    long group_bytes = GROUP * PANEL * (activates ? sizeof(input_t) : sizeof(float)) / (epilogue == SWIGLU ? 2 : 1);
    const char *staged = NULL;
    PHASE(task, own.tasks) {
        long column = task % own.groups * GROUP * PANEL, first = task / own.groups * own.band_rows;
        long count = MIN(own.band_rows, rows - first), tiles = CEIL_DIV(count, ROWS);
        if (staged_row != first) staged = stage_band(x, layer, own, staged_row = first, count);
        /* One tile waits for memory throughout. Of several only the first would, so they fetch the next task's. */
        int is_last = task + 1 == worker->stretch_end;
        const char *weights = task_weights(layer, own, task), *ahead = task_weights(layer, own, task + 1);
        if (is_last) ahead = task_weights(following, next, stretch_start(worker, worker->self, next.tasks));
        long bytes = (is_last ? next : own).group_bytes;
        long steps = tiles * (GROUP / TILE_PANELS) * own.depth / (layer->is_int8 ? 4 : 2);
        Upcoming upcoming = {ahead, AMX || tiles > 1 ? MIN(128, CEIL_DIV(bytes, steps)) : 0};
        for (long row = 0; tiles; tiles--) {
            int height = AMX ? MIN(ROWS, count - row) : CEIL_DIV(count - row, tiles);
            char *to = (char *)out + (first + row) * row_bytes + task % own.groups * group_bytes;
            for (int r = 0; r < height; r++) fetch(to + r * row_bytes, group_bytes);
            _Alignas(64) float sums[ROWS][GROUP * PANEL];
            const char *a = staged + row * own.row_bytes;
            if (layer->is_int8) multiply_int8_group(height, a, weights, own.depth, sums[0], &upcoming);
            else multiply_group(height, a, weights, own.depth, sums[0], &upcoming);
            for (int r = 0; r < height; r++, row++, to += row_bytes) {
                for (int c = 0; layer->bias && c < GROUP * PANEL; c += LANES)
                    AT(sums[r] + c) += AT(layer->bias + column + c);
                if (activates) activate_row(epilogue, sums[r], (input_t *)to);
                else write_row(epilogue, sums[r], MIN(GROUP * PANEL, layer->outputs - column), (float *)to);
            }
        }
    }
}

void run_linear(const Linear *layer, const float *x, int rows, float *out, int threads) {
    TEAM(threads) linear(worker, (Input){x}, rows, layer, STORE, out, layer);
}
