"""The Triton kernel that attends over paged KV in place, on a GPU. With TRITON_INTERPRET=1 it runs on a CPU."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def attend_paged(  # type: ignore[no-untyped-def]
    queries,
    kv,
    out,
    log_sums,
    tiles,
    tables,
    bounds,
    query_stride,
    block_stride,
    rows,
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
    """One program: a band of the queries that a tile has for one KV head, against one split of their history.

    `kv` points at the layer within block 0. `out` is [split][row][head][DIM], and `log_sums` weighs the splits.
    Without `bounds`, a query sees the tokens up to its own.
    """
    tile = tiles + 4 * tl.program_id(0)
    first_row, count, position, table = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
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
        share = tl.cdiv(tl.cdiv(tl.max(limit, 0) - tl.min(earliest, 0), tl.num_programs(2)), KEYS) * KEYS
        start = tl.min(earliest, 0) + tl.program_id(2) * share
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
        place = (tl.program_id(2) * rows + row) * (KV_HEADS * GROUP) + head
        is_live = query < count * GROUP
        result = (sums / total[:, None]).to(out.dtype.element_ty)
        tl.store(out + place[:, None] * DIM + d, result, mask=is_live[:, None] & (d < DIM))
        tl.store(log_sums + place, high + tl.log(total), mask=is_live)
