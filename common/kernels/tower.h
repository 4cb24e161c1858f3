/* What towers run: attention in which every token sees every token, and a whole encoder. */
#pragma once
#include "attention.h"
#include "linear.h"

/* Room for the keys and values of all heads, each of which lies in one piece. */
typedef struct {
    Head first;
    long tokens, heads, width;
} Sequence;

static Sequence sequence_of(long tokens, long heads, long width) {
    long dim = CEIL_DIV(width, PANEL) * PANEL, blocks = CEIL_DIV(tokens, PANEL), size = blocks * PANEL * dim;
    weight_t *kv = scratch(TOWER_KV, 2 * heads * size * sizeof(weight_t));
    int32_t *table = scratch(TOWER_BLOCKS, blocks * sizeof(int32_t));
    for (int i = 0; i < blocks; i++) table[i] = i;
    return (Sequence){{kv, kv + size, table, PANEL * dim, blocks * PANEL, dim}, tokens, heads, width};
}

INLINE Head head_of(const Sequence *sequence, long index) {
    Head head = sequence->first;
    long offset = 2 * index * (head.values - head.keys);
    head.keys += offset, head.values += offset;
    return head;
}

/* The rows of q, k and v lie `stride` apart, and are [heads][width] like those of `out`. */
static void full_attention(Worker *worker, const Sequence *sequence, const float *q, const float *k, const float *v,
                           long stride, float scale, float *out) {
    enum { BAND = 8 * ROWS };
    long tokens = sequence->tokens, heads = sequence->heads, width = sequence->width, bands = CEIL_DIV(tokens, BAND);
    PHASE(block, CEIL_DIV(tokens, PANEL)) {
        _Alignas(64) float key[MAX_HEAD_DIM] = {0}, value[MAX_HEAD_DIM] = {0};
        for (long t = block * PANEL; t < MIN(tokens, (block + 1) * PANEL); t++) {
            for (long h = 0; h < heads; h++) {
                Head head = head_of(sequence, h);
                for (long d = 0, at = t * stride + h * width; d < width; d++) key[d] = k[at + d], value[d] = v[at + d];
                store_token(&head, t, key, value);
            }
        }
    }
    PHASE(task, heads * bands) {
        long h = task / bands, start = task % bands * BAND, end = MIN(tokens, start + BAND);
        Head head = head_of(sequence, h);
        for (long t = start; t < end; t += ROWS) {
            int rows = MIN(ROWS, end - t), visible[ROWS];
            const float *queries[ROWS];
            float *results[ROWS];
            for (int r = 0; r < rows; r++) {
                queries[r] = q + (t + r) * stride + h * width;
                results[r] = out + ((t + r) * heads + h) * width;
                visible[r] = tokens;
                fetch(queries[r] + ROWS * stride, width * sizeof(float));
                fetch(results[r], width * sizeof(float));
            }
            attend(&head, rows, queries, NULL, visible, width, scale, 0, results);
        }
    }
}

/* q, k, v and out are [tokens][heads][width]. */
void run_attention(const float *q, const float *k, const float *v, int tokens, int heads, int width, float scale,
                   float *out, int threads) {
    Sequence sequence = sequence_of(tokens, heads, width);
    TEAM(threads) full_attention(worker, &sequence, q, k, v, heads * width, scale, out);
}

typedef struct {
    Linear qkv, out, up, down;
    Norm attention_norm, mlp_norm;
} EncoderLayer;

/* Run SigLIP's layers over x[tokens][hidden] in place. */
void run_encoder(const EncoderLayer *layers, int layer_count, int heads, float *x, int tokens, int threads) {
    long hidden = layers->out.outputs, width = hidden / heads;
    long widest = MAX(4 * hidden, input_stride(layers->up.outputs));
    Sequence sequence = sequence_of(tokens, heads, width);
    float scale = 1 / sqrtf(width);
    float *wide = scratch(ACTIVATIONS, tokens * widest * sizeof(float)), *attended = wide + 3 * hidden * tokens;
    TEAM(threads) for (int index = 0; index < layer_count; index++) {
        const EncoderLayer *layer = layers + index, *next = layers + (index + 1) % layer_count;
        linear(worker, (Input){x, layer->attention_norm}, tokens, &layer->qkv, STORE, wide, &layer->out);
        full_attention(worker, &sequence, wide, wide + hidden, wide + 2 * hidden, 3 * hidden, scale, attended);
        linear(worker, (Input){attended}, tokens, &layer->out, ADD, x, &layer->up);
        linear(worker, (Input){x, layer->mlp_norm}, tokens, &layer->up, GELU_TANH, wide, &layer->down);
        linear(worker, (Input){.staged = (input_t *)wide}, tokens, &layer->down, ADD, x, &next->qkv);
    }
}
