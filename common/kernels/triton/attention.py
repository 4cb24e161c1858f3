"""Attention over paged KV in place. `StepLayout` describes `rows`, `tasks` and `tables`."""

import triton
import triton.language as tl


@triton.jit
def attend_paged(
    queries,
    kv,
    out,
    partials,
    log_sums,
    rows,
    tasks,
    tables,
    bounds,
    query_stride,
    block_stride,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    BANDS: tl.constexpr,
    BAND: tl.constexpr,
    KEYS: tl.constexpr,
):
    """One program: a band of the queries that a task has for one KV head, against one split of their history.

    `kv` points at the layer within block 0. A whole history's result goes to `out`, and a split's to `partials`.
    Without `bounds`, a query sees the tokens up to its own.
    """
    task = tasks + 6 * tl.program_id(0)
    first_row, count, position, table = tl.load(task), tl.load(task + 1), tl.load(task + 2), tl.load(task + 3)
    split, splits = tl.load(task + 4), tl.load(task + 5)
    kv_head, first = tl.program_id(1) // BANDS, tl.program_id(1) % BANDS * BAND
    if first < count * GROUP:
        query = first + tl.arange(0, BAND)
        token = tl.minimum(query // GROUP, count - 1)
        row, head = (first_row + token).to(tl.int64), kv_head * GROUP + query % GROUP
        d = tl.arange(0, PADDED_DIM)[None, :]
        q = tl.load(queries + (row * query_stride + head * DIM)[:, None] + d, mask=d < DIM, other=0.0)
        if bounds is None:
            earliest, limit = 0 * token, position + token + 1
        else:
            earliest, limit = tl.load(bounds + 2 * row), tl.load(bounds + 2 * row + 1)
        share = tl.cdiv(tl.cdiv(tl.max(limit, 0) - tl.min(earliest, 0), splits), KEYS) * KEYS
        start = tl.min(earliest, 0) + split * share
        stop = tl.minimum(tl.max(limit, 0), start + share)
        high = tl.full([BAND], -1e30, tl.float32)
        total = tl.zeros([BAND], tl.float32)
        sums = tl.zeros([BAND, PADDED_DIM], tl.float32)
        for at in range(start, stop, KEYS):
            past = at + tl.arange(0, KEYS)
            block = tl.load(tables + table + past // BLOCK, mask=past < stop, other=0).to(tl.int64)
            keys = kv + (block * block_stride + (kv_head * BLOCK + past % BLOCK) * DIM)[:, None] + d
            exists = (past < stop)[:, None] & (d < DIM)  # a former owner's NaN would survive a weight of zero
            scores = tl.dot(q, tl.trans(tl.load(keys, mask=exists, other=0.0)), input_precision="ieee") * scale
            is_seen = (earliest[:, None] <= past[None, :]) & (past[None, :] < limit[:, None])
            scores = tl.where(is_seen, scores, float("-inf"))
            higher = tl.maximum(high, tl.max(scores, 1))
            weights, decay = tl.exp(scores - higher[:, None]), tl.exp(high - higher)
            values = tl.load(keys + KV_HEADS * BLOCK * DIM, mask=exists, other=0.0)
            sums = sums * decay[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
            total = total * decay + tl.sum(weights, 1)
            high = higher
        total = tl.maximum(total, 1e-30, propagate_nan=tl.PropagateNan.ALL)
        is_live, result = query < count * GROUP, sums / total[:, None]
        if splits == 1:
            place = row * (KV_HEADS * GROUP) + head
            tl.store(out + place[:, None] * DIM + d, result.to(out.dtype.element_ty), mask=is_live[:, None] & (d < DIM))
        else:
            place = (tl.load(rows + 4 * row + 2) + split).to(tl.int64) * (KV_HEADS * GROUP) + head
            tl.store(partials + place[:, None] * DIM + d, result, mask=is_live[:, None] & (d < DIM))
            tl.store(log_sums + place, high + tl.log(total), mask=is_live)


@triton.jit
def merge_splits(out, partials, log_sums, rows, HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr):
    """One program: one head of a row. It weighs each split of the history by the sum of its scores."""
    AT_ONCE: tl.constexpr = 16
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first, splits = tl.load(rows + 4 * row + 2).to(tl.int64), tl.load(rows + 4 * row + 3)
    if splits > 1:
        d = tl.arange(0, PADDED_DIM)[None, :]
        high, total = tl.full([1, 1], -1e30, tl.float32), tl.zeros([1, 1], tl.float32)
        sums = tl.zeros([1, PADDED_DIM], tl.float32)
        for at in range(0, splits, AT_ONCE):
            split = at + tl.arange(0, AT_ONCE)[:, None]
            place = (first + split) * HEADS + head
            logs = tl.load(log_sums + place, mask=split < splits, other=float("-inf"))
            results = tl.load(partials + place * DIM + d, mask=(split < splits) & (d < DIM), other=0.0)
            higher = tl.maximum(high, tl.max(logs, 0, keep_dims=True))
            weights, decay = tl.exp(logs - higher), tl.exp(high - higher)
            sums = sums * decay + tl.sum(weights * results, 0, keep_dims=True)
            total = total * decay + tl.sum(weights, 0, keep_dims=True)
            high = higher
        tl.store(out + (row * HEADS + head) * DIM + d, (sums / total).to(out.dtype.element_ty), mask=d < DIM)
