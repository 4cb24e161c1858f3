"""Text-only models of Llama's shape."""

from common.models.family import Family

FAMILY = Family(decoder_prefix="model.")
