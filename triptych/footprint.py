"""What a model takes of a GPU's memory, in bytes unless a name says otherwise."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TowerFootprint:
    weights: int
    row: int
    """Of an embedding."""
    activations_per_piece: int = 0
    """Of a tower whose pieces have one size, as tiles and windows of sound do."""
    activations_per_row: int = 0
    """Of one that takes pictures of any size."""
    largest_piece_rows: int = 0
    activations_per_step: int = 0
    """Of one that takes whole items, one after another."""


@dataclass(frozen=True)
class Footprint:
    weights: int
    """Of the language model."""
    kv_per_token: int
    kv_heads: int
    context: int
    activations_per_token: int
    vocabulary: int
    tower: TowerFootprint | None = None
    knows_weights: bool = True
    """If not, they are a guess, as for a quantized model."""
    knows_rest: bool = True
    """If not, the config only suggests the form of its layers."""
