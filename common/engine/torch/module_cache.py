"""The cache that a `transformers` module gets for one `forward`. It keeps no KV, and lends it recurrent state."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache

from common.engine.torch.kv_pool import KvPool
from common.engine.torch.span import Span
from common.errors import UnsupportedModelError
from common.private_names import require_names

_KNOWN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention", "moe", "mlp"}
_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding", "mamba"}


class StateTensor(NamedTuple):
    """One of the tensors that a recurrent layer keeps for a sequence. In the pool all are float32."""

    layer: int
    kind: str
    number: int
    shape: torch.Size
    dtype: torch.dtype


class _Ragged:
    """The length of sequences that differ in it. A model may ask only whether they have begun."""

    def __eq__(self, other: object) -> bool:
        return not self > other

    def __gt__(self, other: object) -> bool:
        if not (isinstance(other, int) and other == 0):
            raise TypeError("the sequences differ in length")
        return True


def check_layers(config: Any) -> None:
    if unknown := set(getattr(config, "layer_types", None) or ()) - _KNOWN_LAYERS - _RECURRENT_LAYERS:
        raise UnsupportedModelError(f"it has layers of the type {min(unknown)}")


class PassCache(DynamicCache):
    def __init__(self, config: Any, spans: list[Span]) -> None:
        super().__init__(config=config)
        self._spans = spans
        self.updates = 0

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        self.updates += 1
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._spans[0].start if len(self._spans) == 1 else _Ragged()

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0  # like the sizes, it only reaches our mask, which knows better

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return max(span.end for span in self._spans), 0

    def state_tensors(self) -> list[StateTensor]:
        return [StateTensor(*place, tensor.shape[1:], tensor.dtype) for place, tensor in self._states()]

    def read_state(self, tensors: list[StateTensor], kv: KvPool) -> None:
        """A copy, which the layers may change in place."""
        blocks = torch.tensor([span.state_from for span in self._spans], device=kv.device)
        pages = kv.data.index_select(0, blocks.flatten())
        self.set_state(tensors, pages.view(len(blocks), -1).view(torch.float32))

    def set_state(self, tensors: list[StateTensor], values: torch.Tensor) -> None:
        """`values` has a row for each sequence."""
        start = 0
        for each in tensors:
            layer: Any = self.layers[each.layer]
            require_names("transformers", layer, f"is_{each.kind}_initialized", "has_previous_state")
            state = values[:, start : start + each.shape.numel()].view(-1, *each.shape)
            getattr(layer, each.kind)[each.number] = state.to(each.dtype)
            getattr(layer, f"is_{each.kind}_initialized")[each.number] = layer.has_previous_state[each.number] = True
            if each.kind == "conv_states":
                layer.conv_kernel_size[each.number] = each.shape[-1]
            start += each.shape.numel()

    def write_state(self, kv: KvPool) -> None:
        states = [tensor.flatten(1).float() for _, tensor in self._states()]
        for row, span in enumerate(self._spans):
            for blocks in span.state_to:
                values = [state[row] for state in states]
                padding = len(blocks) * kv.page_bytes // 4 - sum(map(len, values))
                pages = torch.cat([*values, values[0].new_zeros(padding)]).view(torch.int64).view(len(blocks), -1)
                kv.data.view(torch.int64).index_copy_(
                    0, torch.tensor(blocks, device=kv.device), pages
                )  # 8 bytes a time

    def _states(self) -> Iterator[tuple[tuple[int, str, int], torch.Tensor]]:
        for index, layer in enumerate(self.layers):
            for kind in ("conv_states", "recurrent_states"):
                for number, tensor in getattr(layer, kind, {}).items():
                    if tensor is not None:
                        yield (index, kind, number), tensor
