"""A decoder layer's elementwise work, which as torch operations would take about twenty launches."""

import torch
import triton
import triton.language as tl

_ELEMENTS = 1024


def gated(gate_up: torch.Tensor) -> torch.Tensor:
    """SwiGLU of contiguous rows that hold the gate and then the up projection."""
    rows, inner = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, inner)
    swiglu[(triton.cdiv(rows * inner, _ELEMENTS),)](gate_up, out, rows, inner, _ELEMENTS)
    return out


@triton.jit(do_not_specialize=["row_count"])
def swiglu(gate_up, out, row_count, INNER: tl.constexpr, ELEMENTS: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    row = index // INNER
    gates, exists = gate_up + index + row * INNER, row < row_count
    gate = tl.load(gates, mask=exists, other=0.0).to(tl.float32)
    up = tl.load(gates + INNER, mask=exists, other=0.0).to(tl.float32)
    tl.store(out + index, (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty), mask=exists)


@triton.jit(do_not_specialize=["row_count"])
def rotate_and_store(
    qkv,
    kv,
    rows,
    rotations,
    q_norm,
    k_norm,
    row_count,
    block_stride,
    epsilon,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr,
    PADDED_HALF: tl.constexpr,
):
    """Queries are normed and rotated in place, keys on their way to `kv`, and values only copied there.

    `kv` points at the layer within block 0, and `rows` is as in `StepLayout`. The norms' weights may both be None.
    """
    HALF: tl.constexpr = DIM // 2
    index = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    row, head = index // (HEADS + 2 * KV_HEADS), index % (HEADS + 2 * KV_HEADS)
    d = tl.arange(0, PADDED_HALF)[None, :]
    source, exists = qkv + index * DIM + d, (row < row_count) & (d < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    low = tl.load(source, mask=exists, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, mask=exists, other=0.0).to(tl.float32)
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + epsilon)
        low *= tl.where(is_value, 1.0, scale * _weights(q_norm, k_norm, d, d < HALF, is_query))
        high *= tl.where(is_value, 1.0, scale * _weights(q_norm, k_norm, HALF + d, d < HALF, is_query))
    cos = tl.load(rotations + row * DIM + d, mask=exists & ~is_value, other=1.0)
    sin = tl.load(rotations + row * DIM + HALF + d, mask=exists & ~is_value, other=0.0)
    low, high = (low * cos - high * sin).to(qkv.dtype.element_ty), (high * cos + low * sin).to(qkv.dtype.element_ty)

    block = tl.load(rows + 4 * row, mask=row < row_count, other=0).to(tl.int64)
    slot = tl.load(rows + 4 * row + 1, mask=row < row_count, other=0)
    stored = kv + block * block_stride + ((head - HEADS) * BLOCK + slot) * DIM + d  # the values' heads follow the keys'
    tl.debug_barrier()  # several threads may hold one element, and none may load what another has stored
    tl.store(source, low, mask=exists & is_query)
    tl.store(source + HALF, high, mask=exists & is_query)
    tl.store(stored, low, mask=exists & ~is_query)
    tl.store(stored + HALF, high, mask=exists & ~is_query)


@triton.jit
def _weights(q_norm, k_norm, d, exists, is_query):
    of_queries, of_keys = tl.load(q_norm + d, mask=exists, other=0.0), tl.load(k_norm + d, mask=exists, other=0.0)
    return tl.where(is_query, of_queries, of_keys).to(tl.float32)
