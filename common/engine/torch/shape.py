"""The dense transformer that we run, read from a `transformers` config and its weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from common.config.checkpoint import Checkpoint
from common.models.weights import Weights

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"

Linear = tuple[torch.Tensor, torch.Tensor | None]
"""A weight and its bias."""


@dataclass(frozen=True)
class LayerWeights:
    qkv: Linear
    out: Linear
    gate_up: Linear
    down: Linear
    attention_norm: torch.Tensor
    mlp_norm: torch.Tensor
    q_norm: torch.Tensor | None
    k_norm: torch.Tensor | None


class TransformerShape:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config: Any = checkpoint.config.get_text_config()
        self.config = config
        self._tied = any(getattr(c, "tie_word_embeddings", False) for c in (checkpoint.config, config))
        self.layers: int = config.num_hidden_layers
        self.hidden: int = config.hidden_size
        self.heads: int = config.num_attention_heads
        self.kv_heads: int = config.num_key_value_heads
        self.head_dim: int = getattr(config, "head_dim", None) or self.hidden // self.heads
        self.vocabulary: int = config.vocab_size
        self.deepstack_levels = checkpoint.embedding_width // self.hidden - 1
        self.epsilon: float = config.rms_norm_eps
        self.context: int = config.max_position_embeddings

    def quantizes_mlp(self, layer: int) -> bool:
        """With int8. The last one's errors reach the logits several times as strongly as most."""
        return layer < self.layers - 1

    def read_embedding(self, weights: Weights) -> torch.Tensor:
        return weights.get(_prefix(weights) + _EMBEDDING, (self.vocabulary, self.hidden))

    def read_norm(self, weights: Weights) -> torch.Tensor:
        return weights.get(f"{_prefix(weights)}norm.weight", (self.hidden,))

    def read_head(self, weights: Weights) -> torch.Tensor | None:
        """None if it is the embedding. Some checkpoints store a tied head a second time."""
        name = weights.prefix("", _HEAD) + _HEAD
        if self._tied and name not in weights:
            return None
        head = weights.get(name, (self.vocabulary, self.hidden))
        return None if self._tied and head.equal(self.read_embedding(weights)) else head

    def read_layers(self, weights: Weights) -> Iterator[LayerWeights]:
        for index in range(self.layers):
            yield self._read_layer(weights, f"{_prefix(weights)}layers.{index}.")

    def _read_layer(self, weights: Weights, prefix: str) -> LayerWeights:
        def linear(inputs: int, **parts: int) -> Linear:
            names = {f"{prefix}{name.replace('__', '.')}_proj.": outputs for name, outputs in parts.items()}
            weight = torch.cat([weights.get(f"{name}weight", (n, inputs)) for name, n in names.items()])
            if f"{next(iter(names))}bias" not in weights:
                return weight, None
            return weight, torch.cat([weights.get(f"{name}bias", (n,)) for name, n in names.items()])

        def head_norm(name: str) -> torch.Tensor | None:
            has_norm = self.config.model_type.startswith("qwen3")
            return weights.get(f"{prefix}self_attn.{name}.weight", (self.head_dim,)) if has_norm else None

        q, kv, inner = (self.heads * self.head_dim, self.kv_heads * self.head_dim, self.config.intermediate_size)
        return LayerWeights(
            qkv=linear(self.hidden, self_attn__q=q, self_attn__k=kv, self_attn__v=kv),
            out=linear(q, self_attn__o=self.hidden),
            gate_up=linear(self.hidden, mlp__gate=inner, mlp__up=inner),
            down=linear(inner, mlp__down=self.hidden),
            attention_norm=weights.get(f"{prefix}input_layernorm.weight", (self.hidden,)),
            mlp_norm=weights.get(f"{prefix}post_attention_layernorm.weight", (self.hidden,)),
            q_norm=head_norm("q_norm"),
            k_norm=head_norm("k_norm"),
        )


def _prefix(weights: Weights) -> str:
    return weights.prefix("", _EMBEDDING)
