/* Attention over the KV pool, in place. */
#pragma once
#include "attention.h"

/* Consecutive tokens of one sequence within one KV block. */
typedef struct {
    int32_t row, count, position, table_start;
} Run;

typedef struct {
    weight_t *kv; /* [block][layer][keys, values][kv head][PANEL * head_dim] */
    const Run *runs;
    const int32_t *tables;
    int64_t block_stride; /* a block may hold further layers of another shape */
    int32_t run_count, layer_count, kv_heads, head_dim;
} Batch;

static Head kv_head(const Batch *batch, int layer, int head, Run run) {
    long size = PANEL * batch->head_dim, side = size * batch->kv_heads;
    weight_t *keys = batch->kv + 2 * layer * side + head * size;
    return (Head){keys, keys + side, batch->tables + run.table_start, batch->block_stride, 0, batch->head_dim};
}

/* Each query sees the tokens from bounds[row][0] to before bounds[row][1] or, without bounds, those up to its own.
 * Neither bound falls from one row of a run to the next. `out` is [row][head][head_dim]. */
static void paged_attention(Worker *worker, const Batch *batch, int layer, const float *q, long q_stride, int heads,
                            const int32_t (*bounds)[2], float *out) {
    int dim = batch->head_dim, share = heads / batch->kv_heads;
    PHASE(task, (long)batch->run_count * batch->kv_heads) { /* queries that share a KV head share a tile */
        Run run = batch->runs[task / batch->kv_heads];
        int h = task % batch->kv_heads;
        Head head = kv_head(batch, layer, h, run);
        int skipped = bounds ? bounds[run.row][0] / PANEL * PANEL : 0;
        head.blocks += skipped / PANEL;
        for (int first = 0; first < run.count * share; first += ROWS) {
            int rows = MIN(ROWS, run.count * share - first), hidden[ROWS], visible[ROWS];
            const float *queries[ROWS];
            float *results[ROWS];
            for (int r = 0; r < rows; r++) {
                long t = (first + r) / share, column = (h * share + (first + r) % share) * dim;
                queries[r] = q + (run.row + t) * q_stride + column;
                results[r] = out + (run.row + t) * heads * dim + column;
                hidden[r] = bounds ? bounds[run.row + t][0] - skipped : 0;
                visible[r] = bounds ? bounds[run.row + t][1] - skipped : run.position + t + 1;
            }
            attend(&head, rows, queries, hidden, visible, dim, 1 / sqrtf(dim), first == 0, results);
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
            store_token(&head, run.position + t, k + at, v + at);
        }
    }
}

/* q and out are [row][head][head_dim]. */
void run_paged_attention(const Batch *batch, int layer, const float *q, int heads, const int32_t (*bounds)[2],
                         float *out, int threads) {
    TEAM(threads) paged_attention(worker, batch, layer, q, heads * batch->head_dim, heads, bounds, out);
}
