"""The sizes of Whisper's text half, which the router and the engine both need."""

from common.config.checkpoint import Checkpoint
from common.errors import StartupError
from common.scheduling.blocks import BLOCK_TOKENS, blocks_for


class WhisperShape:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        if config.activation_function != "gelu":
            raise StartupError(f"the activation {config.activation_function} is not supported. Supported: gelu")
        self.layers: int = config.decoder_layers
        self.hidden: int = config.d_model
        self.inner: int = config.decoder_ffn_dim
        self.kv_heads: int = config.decoder_attention_heads
        self.head_dim = self.hidden // self.kv_heads
        self.vocabulary: int = config.vocab_size
        self.audio_rows: int = config.max_source_positions
        self.text_start = blocks_for(self.audio_rows) * BLOCK_TOKENS
        self.context: int = self.text_start + config.max_target_positions
