/* A whole step of the transformer. */
#pragma once
#include "linear.h"
#include "paged.h"

typedef struct {
    Linear qkv, out, gate_up, down;
    Norm attention_norm, mlp_norm, q_norm, k_norm;
} Layer;

typedef struct {
    const Layer *layers;
    Linear head;
    Norm norm;
    int32_t hidden, heads;
} Transformer;

static void rotate(float *x, int dim, Norm norm, const float *cos) {
    int half = dim / 2;
    const float *sin = cos + half;
    if (norm.weight) {
        float scale = inverse_rms(x, dim, 0, norm.epsilon);
        for (int d = 0; d < dim; d++) x[d] *= scale * norm.weight[d];
    }
    for (int d = 0; d < half; d++) {
        float low = x[d], high = x[d + half];
        x[d] = low * cos[d] - high * sin[d];
        x[d + half] = high * cos[d] + low * sin[d];
    }
}

static void rotate_and_store(Worker *worker, const Transformer *model, const Batch *batch, int index,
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
            for (int i = 0; i < share; i++) rotate(row + (h * share + i) * dim, dim, layer->q_norm, turn);
            rotate(key, dim, layer->k_norm, turn);
            store_token(&head, run.position + t, key, key + batch->kv_heads * dim);
        }
    }
}

static void keep_picked(const Batch *picked, float *rows, long width) {
    for (long to = 0; to < picked->run_count; to++)
        memmove(rows + to * width, rows + picked->runs[to].row * width, width * sizeof(float));
}

/* Run all layers over x[rows][hidden], which is overwritten, and compute the logits of the rows in `picked`: runs of
 * one token each, in ascending order. `rotations` is [rows][cos, sin][head_dim / 2], and
 * deepstack[levels][rows][hidden] is added to the first layers' outputs. */
void run_transformer(const Transformer *model, const Batch *batch, const Batch *picked, float *x, int rows,
                 const float *rotations, const float *deepstack, int levels, float *logits, int threads) {
    const Layer *first = model->layers;
    long hidden = model->hidden, qkv_width = first->qkv.outputs, attended_width = first->out.inputs;
    long widest = MAX(qkv_width + attended_width, input_stride(first->down.inputs));
    float *wide = scratch(ACTIVATIONS, rows * widest * sizeof(float)), *attended = wide + rows * qkv_width;
    Input activated = {.staged = (input_t *)wide};
    TEAM(threads) {
        for (long index = 0; index < batch->layer_count; index++) {
            const Layer *layer = model->layers + index;
            int is_last = index + 1 == batch->layer_count; /* then only picked rows need more than their KV */
            long live = is_last ? picked->run_count : rows;
            linear(worker, (Input){x, layer->attention_norm}, rows, &layer->qkv, STORE, wide, &layer->out);
            rotate_and_store(worker, model, batch, index, rotations, wide);
            paged_attention(worker, is_last ? picked : batch, index, wide, qkv_width, model->heads, NULL, attended);
            if (live < rows) PHASE(task, 2) keep_picked(picked, task ? x : attended, task ? hidden : attended_width);
            linear(worker, (Input){attended}, live, &layer->out, ADD, x, &layer->gate_up);
            linear(worker, (Input){x, layer->mlp_norm}, live, &layer->gate_up, SWIGLU, wide, &layer->down);
            linear(worker, activated, live, &layer->down, ADD, x, is_last ? &model->head : &layer[1].qkv);
            if (index >= levels) continue;
            PHASE(row, live) {
                const float *level = deepstack + (index * rows + (is_last ? picked->runs[row].row : row)) * hidden;
                for (long i = 0; i < hidden; i++) x[row * hidden + i] += level[i];
            }
        }
        linear(worker, (Input){x, model->norm}, picked->run_count, &model->head, STORE, logits, &first->qkv);
    }
}
