"""Gives a `transformers` module our paged attention.

Each call of its attention function brings the new tokens' keys and values, and has a place of its own in a KV block.
So nothing here depends on how a model numbers its layers, shares KV between them, or compresses it for its own cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from common.device.compute import Compute
from common.engine.torch.attention import Attention, attention_for
from common.engine.torch.kv_pool import KvPool, KvShape
from common.engine.torch.module_masks import MaskFunction, bounds_of
from common.engine.torch.span import Span
from common.engine.torch.torch_attention import TorchAttention
from common.errors import UnsupportedModelError
from common.kernels.native import MAX_WIDE_HEAD_DIM, PANEL

PAGED = "triptych_paged"


class Slot(NamedTuple):
    """Where one call's KV lies."""

    shape: int
    layer: int
    is_shared: bool
    """Whether an earlier call has stored it."""


class ForwardPass:
    """One `forward` over spans of equal length, each of which is a row of the model's batch."""

    def __init__(self, spans: list[Span], queries: torch.Tensor, has_token_types: bool) -> None:
        self.spans, self._queries, self._has_token_types = spans, queries, has_token_types
        self.calls = 0

    def mask(self, mask_function: MaskFunction, window: int | None) -> torch.Tensor:
        reach = None if self._has_token_types else window  # an image may be seen from beyond the window
        return bounds_of(mask_function, self._queries, max(span.end for span in self.spans), reach)

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bounds: Any, options: Any) -> torch.Tensor:
        """From [sequences, heads, tokens, head_dim] to [sequences, tokens, heads, head_dim]."""
        raise NotImplementedError

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


class Survey(ForwardPass):
    """Attends to nothing, and finds out what the model asks of its attention."""

    def __init__(self, spans: list[Span], queries: torch.Tensor, has_token_types: bool) -> None:
        super().__init__(spans, queries, has_token_types)
        self.shapes: list[KvShape] = []
        self.slots: list[Slot] = []
        self.looks_ahead = False
        self.has_terms = False
        """Whether it caps its scores or has sinks, which only `TorchAttention` can do."""
        self._stored: list[tuple[torch.Tensor, torch.Tensor, Slot]] = []

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bounds: Any, options: Any) -> torch.Tensor:
        if options.get("position_bias") is not None:
            raise UnsupportedModelError("its attention adds a bias to its scores")
        self.has_terms |= _has_terms(options)
        if k.shape[2] != self._queries.shape[1]:
            raise UnsupportedModelError("it attends to more than its own tokens")
        if bounds is None or bounds.dtype != torch.int32:
            raise UnsupportedModelError("it makes its attention masks in a way of its own")
        self.looks_ahead |= bool((bounds[:, 0, :, 1] > self._queries[:, -q.shape[2] :] + 1).any())
        earlier = next((slot for keys, values, slot in self._stored if keys is k and values is v), None)
        self.slots.append(earlier._replace(is_shared=True) if earlier else self._new_slot(k, v))
        self._stored.append((k, v, self.slots[-1]))
        return q.new_zeros(len(q), q.shape[2], q.shape[1], v.shape[3])

    def _new_slot(self, k: torch.Tensor, v: torch.Tensor) -> Slot:
        dim = max(k.shape[3], v.shape[3])
        if dim > MAX_WIDE_HEAD_DIM:
            raise UnsupportedModelError(f"its heads are wider than {MAX_WIDE_HEAD_DIM}")
        form = k.shape[1], dim + -dim % PANEL
        if form not in [shape[1:] for shape in self.shapes]:
            self.shapes.append(KvShape(0, *form))
        index = [shape[1:] for shape in self.shapes].index(form)
        self.shapes[index] = KvShape(self.shapes[index].layers + 1, *form)
        return Slot(index, self.shapes[index].layers - 1, is_shared=False)


class PagedPass(ForwardPass):
    def __init__(
        self,
        spans: list[Span],
        queries: torch.Tensor,
        has_token_types: bool,
        slots: list[Slot],
        kv: KvPool,
        compute: Compute,
    ) -> None:
        super().__init__(spans, queries, has_token_types)
        self._slots, self._kv, self._compute = slots, kv, compute
        self._attentions: dict[tuple[int, int], tuple[Attention, torch.Tensor | None]] = {}

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bounds: Any, options: Any) -> torch.Tensor:
        slot = self._slots[self.calls]
        dim, scaling = self._kv.tensors[slot.shape].shape[-1], options.get("scaling") or q.shape[3] ** -0.5
        if not slot.is_shared:
            self._attention(slot, None).store(slot.layer, self._rows(k, dim), self._rows(v, dim))
        queries, factor = self._rows(q, dim), scaling * dim**0.5  # the kernels divide by that root
        queries, attention = queries if abs(factor - 1) < 1e-9 else queries * factor, self._attention(slot, bounds)
        if _has_terms(options):
            assert isinstance(attention, TorchAttention)
            out = attention.attend_with_terms(slot.layer, queries, options.get("softcap"), options.get("s_aux"))
        else:
            out = attention.attend(slot.layer, queries)
        return out[..., : v.shape[3]].reshape(len(q), q.shape[2], q.shape[1], -1).to(q.dtype)

    def _rows(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        """Zeros that widen a head change no score."""
        rows = x.transpose(1, 2).flatten(0, 1).to(self._compute.activation_dtype)
        return rows if rows.shape[2] == dim else pad(rows, (0, dim - rows.shape[2]))

    def _attention(self, slot: Slot, bounds: torch.Tensor | None) -> Attention:
        """Layers of a kind share their mask. Late layers may have only the last queries."""
        key = slot.shape, id(bounds)
        if key not in self._attentions:
            spans, rows = self.spans, None
            if bounds is not None:
                spans = [replace(span, start=span.end - bounds.shape[2]) for span in spans]
                rows = bounds.reshape(-1, 2).contiguous()
            self._attentions[key] = attention_for(self._compute, self._kv.tensors[slot.shape], spans, rows), bounds
        return self._attentions[key][0]


_current: ContextVar[ForwardPass] = ContextVar("forward pass")


def _has_terms(options: dict[str, Any]) -> bool:
    return options.get("softcap") is not None or options.get("s_aux") is not None


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    forward_pass = _current.get()
    out = forward_pass.attend(query, key, value, attention_mask, options)
    forward_pass.calls += 1
    return out, None


def _mask(*, mask_function: MaskFunction, local_size: int | None = None, **_: Any) -> torch.Tensor | None:
    """A model whose window is switched off may still ask for its mask."""
    return None if local_size == 0 else _current.get().mask(mask_function, local_size)


AttentionInterface.register(PAGED, _attention)
AttentionMaskInterface.register(PAGED, _mask)
