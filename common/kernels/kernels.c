/* CPU kernels: linear layers, attention and a whole decoder step. docs/kernels.md has the layouts.
 *
 * native.py compiles this file for the host, once per dtype (-DBFLOAT16=0|1). Everything is built on
 * one register tile, `multiply`. Sums are float32 and always run in the same order, so a token's
 * result does not depend on the batch, the chunking or the number of threads.
 */
#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

/* ---- Vectors. Tests set LANES and PAIRED_DOT to run other processors' code paths here. ---- */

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

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint32_t __attribute__((aligned(2), may_alias)) word;
#define AT(pointer) (*(floats *)(pointer))

INLINE floats splat(float x) { return x - (floats){0}; }

INLINE floats larger(floats a, floats b) { /* b if either is NaN */
#if LANES == 16 && defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif LANES == 8 && defined(__AVX2__)
    return _mm256_max_ps(a, b);
#else
    return (floats)(((a > b) & (ints)a) | (~(a > b) & (ints)b));
#endif
}

INLINE float total(floats v) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

#define LOG2_E 1.44269504f

/* 2^x for |x| < 126, as 2^n * 2^r with |r| <= 1/2. The series stops where the dtype's precision does. */
INLINE floats power_of_two(floats x) {
    floats shifted = x + (12582912.0f + 127); /* adding 1.5 * 2^23 rounds to an integer; 127 is the exponent's bias */
    floats r = x - (shifted - (12582912.0f + 127));
    floats tail = splat(9.61812911e-3f);
    if (!BFLOAT16) tail += r * (1.33335581e-3f + r * 1.54035304e-4f);
    return (1.0f + r * (0.693147181f + r * (0.240226507f + r * (5.55041087e-2f + r * tail)))) * (floats)((words)shifted << 23);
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
    *(halves *)to = __builtin_convertvector(ROUND_TO_BFLOAT16((words)v), halves);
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
#endif

/* ---- The register tile ---- */

#define PANEL 16 /* columns that are stored together, and tokens in a KV block */
#define VECTORS (PANEL / LANES)
#define ROWS 6
#define TILE_PANELS (LANES == 16 ? 4 : 1)
#define THIN_TILE_PANELS (LANES == 16 ? 4 : 2) /* one or two rows need more columns to hide latency */
#define GROUP 4                                /* panels in one task of a linear layer */

/* Where element (k, column) lies in a panel. */
INLINE long in_panel(long k, int column) { return k / PAIR * PAIR * PANEL + column * PAIR + k % PAIR; }

/* The right-hand side of a product. Its panels lie side by side and its slabs below each other;
 * either may be scattered by a block table, which is how attention reads paged KV in place. */
typedef struct {
    const weight_t *base;
    const int32_t *panel_table, *slab_table;
    long panel_stride, slab_stride;
    int depth, slab_depth; /* both even */
} Matrix;

/* Has a sum computed here and now. The compiler would otherwise put it off, and run out of registers. */
#if (LANES == 8 && defined(__AVX2__)) || (LANES == 16 && defined(__AVX512F__))
#define PIN(sum) __asm__ volatile("" : "+v"(sum))
#else
#define PIN(sum)
#endif

INLINE void accumulate(const int rows, const int panels, floats sums[ROWS][4 * VECTORS], const input_t *a,
                       long a_stride, const weight_t *const w[4], long k) {
    floats column[4 * VECTORS];
    UNROLL for (int p = 0; p < panels; p++) __builtin_prefetch((const char *)(w[p] + k * PANEL) + 1024);
#if PAIRED_DOT
    UNROLL for (int v = 0; v < panels * VECTORS; v++)
        column[v] = (floats)*(const words *)(w[v / VECTORS] + in_panel(0, v % VECTORS * LANES) + k * PANEL);
    UNROLL for (int r = 0; r < rows; r++) {
        words x = *(const word *)(a + r * a_stride + k) + (words){0};
        UNROLL for (int v = 0; v < panels * VECTORS; v++) sums[r][v] = paired_dot(sums[r][v], x, (words)column[v]);
    }
#else
    UNROLL for (int half = 0; half < 2; half++) {
        UNROLL for (int v = 0; v < panels * VECTORS; v++) {
            const weight_t *at = w[v / VECTORS] + in_panel(0, v % VECTORS * LANES) + k * PANEL;
#if BFLOAT16
            column[v] = half ? (floats)(*(const words *)at & 0xffff0000) : (floats)(*(const words *)at << 16);
#else
            column[v] = AT(at + half * PANEL);
#endif
        }
        UNROLL for (int r = 0; r < rows; r++) {
            floats x = splat(a[r * a_stride + k + half]);
            UNROLL for (int v = 0; v < panels * VECTORS; v++) {
                sums[r][v] += x * column[v];
                PIN(sums[r][v]);
            }
        }
        __asm__ volatile("" ::: "memory"); /* load the pair again: keeping it would spill a sum */
    }
#endif
}

INLINE void tile(const int rows, const int panels, const input_t *a, long a_stride, const Matrix *b, int panel,
                 float *out, long out_stride) {
    floats sums[ROWS][4 * VECTORS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < panels * VECTORS; v++) sums[r][v] = splat(0);
    for (int slab = 0, done = 0; done < b->depth; slab++, done += b->slab_depth) {
        const weight_t *w[4], *base = b->base + (b->slab_table ? b->slab_table[slab] * b->slab_stride : 0);
        UNROLL for (int p = 0; p < panels; p++)
            w[p] = base + (b->panel_table ? b->panel_table[panel + p] : panel + p) * b->panel_stride;
        long depth = MIN(b->slab_depth, b->depth - done);
        for (long k = 0; k < depth; k += 2) accumulate(rows, panels, sums, a + done, a_stride, w, k);
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < panels * VECTORS; v++) AT(out + r * out_stride + v * LANES) = sums[r][v];
}

/* out[rows, panels * PANEL] = a[rows, depth] x panels of b from `first` on, for up to ROWS rows. */
static __attribute__((noinline)) void multiply(int rows, const input_t *a, long a_stride, const Matrix *b,
                                               int first, int panels, float *out, long out_stride) {
    int p = 0;
#define CASE(n, width)                                                                                         \
    case n:                                                                                                    \
        for (; p + width <= panels; p += width) tile(n, width, a, a_stride, b, first + p, out + p * PANEL, out_stride); \
        for (; width > 1 && p < panels; p++) tile(n, 1, a, a_stride, b, first + p, out + p * PANEL, out_stride); \
        break;
    switch (rows) {
        CASE(1, THIN_TILE_PANELS) CASE(2, THIN_TILE_PANELS) CASE(3, TILE_PANELS)
        CASE(4, TILE_PANELS) CASE(5, TILE_PANELS) CASE(6, TILE_PANELS)
    }
}

/* ---- Sharing work between threads ----
 *
 * All threads walk through the same phases and claim tasks from one counter. A phase ends when its
 * tasks are done, not when every thread has arrived, so a thread whose core was taken by another
 * process delays nobody unless it holds a task.
 */
typedef struct {
    _Alignas(64) atomic_long claimed;
    _Alignas(64) atomic_long finished;
} Progress;

typedef struct {
    Progress *progress;
    long phase_start;
} Worker;

/* This thread's next task among `count`, or -1 once all of them are finished. */
static long next_task(Worker *worker, long count, int finished_one) {
    Progress *progress = worker->progress;
    long end = worker->phase_start + count;
    if (finished_one) atomic_fetch_add(&progress->finished, 1);
    for (long task = atomic_load(&progress->claimed); task < end;)
        if (atomic_compare_exchange_weak(&progress->claimed, &task, task + 1)) return task - worker->phase_start;
    for (long spins = 0; atomic_load(&progress->finished) < end; spins++) {
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
        if (spins > 4000) sched_yield();
    }
    worker->phase_start = end;
    return -1;
}
#define PHASE(task, count) \
    for (long task = next_task(worker, count, 0); task >= 0; task = next_task(worker, count, 1))

/* ---- Linear layers ---- */

typedef struct {
    const weight_t *weight; /* [panel][inputs / PAIR][PANEL][PAIR], whole groups of panels */
    const float *bias;      /* padded likewise, or null */
    int32_t inputs, outputs;
} Linear;

enum Epilogue { STORE, GELU_TANH, ADD, SWIGLU };

/* A padded row length, so that the rows of a tile do not share cache sets. */
INLINE long input_stride(long width) { return CEIL_DIV(width, 32) * 32 + 32; }

INLINE floats finish(enum Epilogue epilogue, floats x) {
    return epilogue == GELU_TANH ? gated(x, x * (1.59576912f + 0.0713548163f * x * x)) : x;
}

/* Write one row of one task. For SWIGLU, gate and up panels alternate and `out` holds input_t. */
INLINE void write_row(enum Epilogue epilogue, float *sums, int column, int width, int outputs, void *out, long row) {
    if (epilogue == SWIGLU) {
        for (int c = 0; c < width / 2; c += LANES) {
            float *gate = sums + c / PANEL * 2 * PANEL + c % PANEL;
            store_inputs((input_t *)out + row * input_stride(outputs / 2) + column / 2 + c,
                         gated(AT(gate), AT(gate)) * AT(gate + PANEL));
        }
        return;
    }
    float *to = (float *)out + row * outputs + column;
    int c = 0, valid = MIN(width, outputs - column);
    for (; c + LANES <= valid; c += LANES) AT(to + c) = finish(epilogue, AT(sums + c)) + (epilogue == ADD ? AT(to + c) : splat(0));
    for (; c < valid; c++) to[c] = finish(epilogue, splat(sums[c]))[0] + (epilogue == ADD ? to[c] : 0);
}

static void linear(Worker *worker, const Linear *layer, const input_t *a, int rows, enum Epilogue epilogue, void *out) {
    enum { BAND = 22 * ROWS };
    int depth = CEIL_DIV(layer->inputs, 2) * 2, panels = rows <= 3 * ROWS ? THIN_TILE_PANELS : GROUP;
    int width = panels * PANEL, groups = CEIL_DIV(layer->outputs, width);
    long stride = input_stride(layer->inputs);
    Matrix b = {layer->weight, NULL, NULL, (long)depth * PANEL, 0, depth, depth};
    PHASE(task, (long)groups * CEIL_DIV(rows, BAND)) {
        int column = task % groups * width, row = task / groups * BAND, end = MIN(rows, row + BAND);
        for (int tiles = CEIL_DIV(end - row, ROWS); tiles; tiles--) {
            int height = CEIL_DIV(end - row, tiles);
            _Alignas(64) float sums[ROWS][GROUP * PANEL];
            multiply(height, a + row * stride, stride, &b, column / PANEL, panels, sums[0], GROUP * PANEL);
            for (int r = 0; r < height; r++, row++) {
                for (int c = 0; layer->bias && c < width; c += LANES) AT(sums[r] + c) += AT(layer->bias + column + c);
                write_row(epilogue, sums[r], column, width, layer->outputs, out, row);
            }
        }
    }
}

INLINE float inverse_rms(const float *x, int width, float epsilon) {
    floats squares = splat(0);
    int i = 0;
    for (; i + LANES <= width; i += LANES) squares += AT(x + i) * AT(x + i);
    float sum = total(squares);
    for (; i < width; i++) sum += x[i] * x[i];
    return 1 / sqrtf(sum / width + epsilon);
}

/* Make rows of x (all, or those in `picks`) the input of a linear layer, RMS-normalised if `norm`. */
static void stage(Worker *worker, const float *x, const int32_t *picks, int rows, int width, const float *norm,
                  float epsilon, input_t *out) {
    PHASE(task, CEIL_DIV(rows, 8)) for (long row = task * 8; row < MIN(rows, task * 8 + 8); row++) {
        const float *from = x + (picks ? picks[row] : row) * width;
        input_t *to = out + row * input_stride(width);
        float scale = norm ? inverse_rms(from, width, epsilon) : 1;
        for (int i = 0; i < width; i++) to[i] = to_input(norm ? from[i] * scale * norm[i] : from[i]);
        to[width] = 0; /* the partner of an odd last element */
    }
}

/* ---- Attention ---- */

/* One head's keys and values: in each block, a panel of keys and head_dim / PANEL panels of values. */
typedef struct {
    weight_t *keys, *values;
    const int32_t *blocks;
    long block_stride;
    int head_dim; /* a multiple of PANEL */
} Head;

static void store_token(const Head *head, int position, const float *key, const float *value, int width) {
    long block = head->blocks[position / PANEL] * head->block_stride;
    weight_t *keys = head->keys + block, *values = head->values + block;
    int slot = position % PANEL;
    if (slot == 0) { /* a former owner's NaN would survive a weight of zero */
        memset(keys, 0, PANEL * head->head_dim * sizeof(weight_t));
        memset(values, 0, PANEL * head->head_dim * sizeof(weight_t));
    }
    for (int d = 0; d < width; d++) {
        keys[in_panel(d, slot)] = to_weight(key[d]);
        values[d / PANEL * PANEL * PANEL + in_panel(slot, d % PANEL)] = to_weight(value[d]);
    }
}

/* Unnormalised softmax of the first `visible` scores, zero up to `padded`. Returns 1 / their sum. */
static float softmax(float *scores, int visible, int padded, float scale, input_t *weights) {
    for (int i = visible; i < padded; i++) scores[i] = -INFINITY;
    floats highs = splat(-INFINITY), sums = splat(0);
    for (int i = 0; i < padded; i += LANES) highs = larger(highs, AT(scores + i));
    float high = highs[0];
    for (int i = 1; i < LANES; i++) high = highs[i] > high ? highs[i] : high;
    for (int i = 0; i < padded; i += LANES) {
        floats x = (AT(scores + i) - high) * (scale * LOG2_E);
        floats e = (floats)((ints)power_of_two(x) & ~(x < -80.0f));
        sums += e;
        store_inputs(weights + i, e);
    }
    return 1 / total(sums);
}

#define MAX_HEAD_DIM 256

/* Attend with up to ROWS queries, of which the last sees the most tokens. */
static void attend(const Head *head, int rows, const float *const queries[], const int visible[], int width,
                   float scale, float *scratch, float out[ROWS][MAX_HEAD_DIM]) {
    int dim = head->head_dim, blocks = CEIL_DIV(visible[rows - 1], PANEL);
    long stride = input_stride(blocks * PANEL);
    input_t q[ROWS][MAX_HEAD_DIM], *weights = (input_t *)(scratch + (PAIRED_DOT ? ROWS * stride : 0));
    float norms[ROWS];
    for (int r = 0; r < rows; r++) {
        for (int d = 0; d < width; d++) q[r][d] = to_input(queries[r][d]);
        for (int d = width; d < dim; d++) q[r][d] = 0;
    }
    Matrix keys = {head->keys, head->blocks, NULL, head->block_stride, 0, dim, dim};
    multiply(rows, q[0], MAX_HEAD_DIM, &keys, 0, blocks, scratch, stride);
    for (int r = 0; r < rows; r++)
        norms[r] = softmax(scratch + r * stride, visible[r], blocks * PANEL, scale, weights + r * stride);
    Matrix values = {head->values, NULL, head->blocks, PANEL * PANEL, head->block_stride, blocks * PANEL, PANEL};
    multiply(rows, weights, stride, &values, 0, dim / PANEL, out[0], MAX_HEAD_DIM);
    for (int r = 0; r < rows; r++)
        for (int d = 0; d < dim; d += LANES) AT(out[r] + d) *= norms[r];
}

/* ---- Scratch memory: kept per thread and only ever grown. Running out of it ends the process. ---- */

enum Scratch { INPUTS, WIDE_INPUTS, QKV, SCORES, SCRATCH_KINDS };

static void *scratch(enum Scratch kind, size_t bytes) {
    static _Thread_local struct { void *memory; size_t bytes; } held[SCRATCH_KINDS];
    if (held[kind].bytes < bytes) {
        free(held[kind].memory);
        held[kind].bytes = CEIL_DIV(bytes + bytes / 4, 64) * 64;
        if (!(held[kind].memory = aligned_alloc(64, held[kind].bytes))) abort();
    }
    return held[kind].memory;
}

INLINE float *score_scratch(int tokens) { return scratch(SCORES, 2 * ROWS * input_stride(tokens) * sizeof(float)); }

/* ---- Entry points for towers ---- */

void run_linear(const Linear *layer, const float *x, int rows, int epilogue, float *out, int threads) {
    input_t *inputs = scratch(INPUTS, rows * input_stride(layer->inputs) * sizeof(input_t));
    Progress progress = {0};
#pragma omp parallel num_threads(threads)
    {
        Worker worker = {&progress, 0};
        stage(&worker, x, NULL, rows, layer->inputs, NULL, 0, inputs);
        linear(&worker, layer, inputs, rows, epilogue, out);
    }
}

/* Every token sees every token. q, k, v and out are [tokens][heads][width]. */
void run_attention(const float *q, const float *k, const float *v, int tokens, int heads, int width, float scale,
                   float *out, int threads) {
    enum { BAND = 8 * ROWS };
    int dim = CEIL_DIV(width, PANEL) * PANEL, blocks = CEIL_DIV(tokens, PANEL), bands = CEIL_DIV(tokens, BAND);
    long size = (long)blocks * PANEL * dim, row = (long)heads * width;
    weight_t *kv = scratch(QKV, 2 * heads * size * sizeof(weight_t));
    int32_t *table = scratch(WIDE_INPUTS, blocks * sizeof(int32_t));
    for (int i = 0; i < blocks; i++) table[i] = i;
    Progress progress = {0};
#pragma omp parallel num_threads(threads)
    {
        Worker *worker = &(Worker){&progress, 0};
        PHASE(h, heads) {
            Head head = {kv + 2 * h * size, kv + (2 * h + 1) * size, table, PANEL * dim, dim};
            for (int t = 0; t < tokens; t++) store_token(&head, t, k + t * row + h * width, v + t * row + h * width, width);
        }
        PHASE(task, (long)heads * bands) {
            long h = task / bands, start = task % bands * BAND, end = MIN(tokens, start + BAND);
            Head head = {kv + 2 * h * size, kv + (2 * h + 1) * size, table, PANEL * dim, dim};
            for (long t = start; t < end; t += ROWS) {
                int rows = MIN(ROWS, end - t), visible[ROWS];
                const float *queries[ROWS];
                _Alignas(64) float result[ROWS][MAX_HEAD_DIM];
                for (int r = 0; r < rows; r++) queries[r] = q + (t + r) * row + h * width, visible[r] = tokens;
                attend(&head, rows, queries, visible, width, scale, score_scratch(tokens), result);
                for (int r = 0; r < rows; r++) memcpy(out + (t + r) * row + h * width, result[r], width * sizeof(float));
            }
        }
    }
}

/* ---- Paged attention ---- */

/* Consecutive tokens of one sequence within one KV block. */
typedef struct {
    int32_t row, count, position, table_start;
} Run;

typedef struct {
    weight_t *kv; /* [block][layer][keys, values][kv head][PANEL * head_dim] */
    const Run *runs;
    const int32_t *tables;
    int32_t run_count, layer_count, kv_heads, head_dim;
} Batch;

static Head kv_head(const Batch *batch, int layer, int head, Run run) {
    long size = PANEL * batch->head_dim, side = size * batch->kv_heads;
    weight_t *keys = batch->kv + 2 * layer * side + head * size;
    return (Head){keys, keys + side, batch->tables + run.table_start, 2 * side * batch->layer_count, batch->head_dim};
}

/* Each query sees the first `fixed` tokens or, if that is 0, those up to its own. Results go to `out`,
 * or to `staged` as the input of a linear layer. */
static void paged_attention(Worker *worker, const Batch *batch, int layer, const float *q, long q_stride, int heads,
                            int fixed, float *out, input_t *staged) {
    int dim = batch->head_dim, share = heads / batch->kv_heads;
    long out_stride = out ? heads * dim : input_stride(heads * dim);
    PHASE(task, (long)batch->run_count * batch->kv_heads) { /* queries that share a KV head share a tile */
        Run run = batch->runs[task % batch->run_count];
        int h = task / batch->run_count;
        Head head = kv_head(batch, layer, h, run);
        float *scores = score_scratch(fixed ? fixed : run.position + run.count);
        for (int first = 0; first < run.count * share; first += ROWS) {
            int rows = MIN(ROWS, run.count * share - first), visible[ROWS];
            const float *queries[ROWS];
            long targets[ROWS];
            _Alignas(64) float result[ROWS][MAX_HEAD_DIM];
            for (int r = 0; r < rows; r++) {
                long t = (first + r) / share, column = (h * share + (first + r) % share) * dim;
                queries[r] = q + (run.row + t) * q_stride + column;
                targets[r] = (run.row + t) * out_stride + column;
                visible[r] = fixed ? fixed : run.position + t + 1;
            }
            attend(&head, rows, queries, visible, dim, 1 / sqrtf(dim), scores, result);
            for (int r = 0; r < rows; r++)
                for (int d = 0; d < dim; d += LANES) {
                    if (out) AT(out + targets[r] + d) = AT(result[r] + d);
                    else store_inputs(staged + targets[r] + d, AT(result[r] + d));
                }
        }
    }
}

/* k and v are [row][kv head][head_dim]. */
void run_store(const Batch *batch, int layer, const float *k, const float *v, int threads) {
#pragma omp parallel for num_threads(threads)
    for (long task = 0; task < (long)batch->run_count * batch->kv_heads; task++) {
        Run run = batch->runs[task / batch->kv_heads];
        Head head = kv_head(batch, layer, task % batch->kv_heads, run);
        for (long t = 0; t < run.count; t++) {
            long at = ((run.row + t) * batch->kv_heads + task % batch->kv_heads) * batch->head_dim;
            store_token(&head, run.position + t, k + at, v + at, batch->head_dim);
        }
    }
}

/* q and out are [row][head][head_dim]. */
void run_paged_attention(const Batch *batch, int layer, const float *q, int heads, int fixed, float *out, int threads) {
    Progress progress = {0};
#pragma omp parallel num_threads(threads)
    paged_attention(&(Worker){&progress, 0}, batch, layer, q, heads * batch->head_dim, heads, fixed, out, NULL);
}

/* ---- The decoder ---- */

typedef struct {
    Linear qkv, out, gate_up, down;
    const float *attention_norm, *mlp_norm, *q_norm, *k_norm; /* the last two may be null */
} Layer;

typedef struct {
    const Layer *layers;
    Linear head;
    const float *norm;
    int32_t hidden, heads;
    float epsilon;
} Decoder;

static void rotate(float *x, int dim, const float *norm, float epsilon, const float *cos) {
    int half = dim / 2;
    const float *sin = cos + half;
    if (norm) {
        float scale = inverse_rms(x, dim, epsilon);
        for (int d = 0; d < dim; d++) x[d] *= scale * norm[d];
    }
    for (int d = 0; d < half; d++) {
        float low = x[d], high = x[d + half];
        x[d] = low * cos[d] - high * sin[d];
        x[d + half] = high * cos[d] + low * sin[d];
    }
}

static void rotate_and_store(Worker *worker, const Decoder *model, const Batch *batch, int index,
                             const float *rotations, float *qkv) {
    const Layer *layer = model->layers + index;
    int dim = batch->head_dim, share = model->heads / batch->kv_heads;
    PHASE(task, (long)batch->run_count * batch->kv_heads) {
        Run run = batch->runs[task / batch->kv_heads];
        int h = task % batch->kv_heads;
        Head head = kv_head(batch, index, h, run);
        for (long t = 0; t < run.count; t++) {
            float *row = qkv + (run.row + t) * layer->qkv.outputs, *key = row + (model->heads + h) * dim;
            const float *turn = rotations + (run.row + t) * dim;
            for (int i = 0; i < share; i++) rotate(row + (h * share + i) * dim, dim, layer->q_norm, model->epsilon, turn);
            rotate(key, dim, layer->k_norm, model->epsilon, turn);
            store_token(&head, run.position + t, key, key + batch->kv_heads * dim, dim);
        }
    }
}

/* Run all layers over x[rows][hidden] in place, then compute the logits of the rows in `picks`. `rotations` is
 * [rows][cos, sin][head_dim / 2], and deepstack[levels][rows][hidden] is added to the first layers' outputs. */
void run_decoder(const Decoder *model, const Batch *batch, float *x, int rows, const float *rotations,
                 const float *deepstack, int levels, const int32_t *picks, int pick_count, float *logits, int threads) {
    const Layer *first = model->layers;
    long wide_width = first->down.inputs > first->out.inputs ? first->down.inputs : first->out.inputs;
    input_t *narrow = scratch(INPUTS, rows * input_stride(model->hidden) * sizeof(input_t));
    input_t *wide = scratch(WIDE_INPUTS, rows * input_stride(wide_width) * sizeof(input_t));
    float *qkv = scratch(QKV, (size_t)rows * first->qkv.outputs * sizeof(float));
    Progress progress = {0};
#pragma omp parallel num_threads(threads)
    {
        Worker *worker = &(Worker){&progress, 0};
        for (long index = 0; index < batch->layer_count; index++) {
            const Layer *layer = model->layers + index;
            stage(worker, x, NULL, rows, model->hidden, layer->attention_norm, model->epsilon, narrow);
            linear(worker, &layer->qkv, narrow, rows, STORE, qkv);
            rotate_and_store(worker, model, batch, index, rotations, qkv);
            paged_attention(worker, batch, index, qkv, layer->qkv.outputs, model->heads, 0, NULL, wide);
            linear(worker, &layer->out, wide, rows, ADD, x);
            stage(worker, x, NULL, rows, model->hidden, layer->mlp_norm, model->epsilon, narrow);
            linear(worker, &layer->gate_up, narrow, rows, SWIGLU, wide);
            linear(worker, &layer->down, wide, rows, ADD, x);
            if (index >= levels) continue;
            PHASE(row, rows) for (long i = row * model->hidden; i < (row + 1) * model->hidden; i++)
                x[i] += deepstack[index * rows * model->hidden + i];
        }
        stage(worker, x, picks, pick_count, model->hidden, model->norm, model->epsilon, narrow);
        linear(worker, &model->head, narrow, pick_count, STORE, logits);
    }
}
