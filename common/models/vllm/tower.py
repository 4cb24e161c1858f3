"""A model's towers as vLLM implements them, with no engine and no language model."""

from tempfile import TemporaryDirectory

import torch
from torch.nn.functional import pad
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.errors import StartupError, summary
from common.identity import Features
from common.models.vllm.inputs import unpack
from common.models.weights import Weights


class VllmTower:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> None:
        if current_platform.device_type != compute.device.type:
            raise StartupError(f"the device is {compute.device}, but this vLLM is for {current_platform.device_type!r}")
        self._compute, self._width = compute, checkpoint.embedding_width
        self._text_width: int = checkpoint.config.get_text_config().hidden_size
        arguments = EngineArgs(
            model=str(checkpoint.folder),
            trust_remote_code=checkpoint.trusts_code,
            dtype=compute.dtype_name,
            load_format="dummy" if weights.are_dummy else "safetensors",
            mm_encoder_only=True,
            mm_processor_cache_gb=0,
            enforce_eager=True,
        )
        try:
            self._config = config = arguments.create_engine_config()
            config.device_config.device = compute.device
            with set_current_vllm_config(config), TemporaryDirectory(prefix="triptych-") as folder:
                init_distributed_environment(1, 0, f"file://{folder}/group", compute.device.index or 0, "gloo")
                initialize_model_parallel()
                self._model = get_model(vllm_config=config)
        except Exception as error:  # each model's code raises its own
            raise StartupError(f"vLLM cannot load the towers of {checkpoint.id.name}: {summary(error)}") from error

    def __call__(self, features: list[Features]) -> list[torch.Tensor]:
        with torch.inference_mode(), set_current_vllm_config(self._config), set_forward_context(None, self._config):
            return list(map(self._encode, features))

    def _encode(self, features: Features) -> torch.Tensor:
        rows: torch.Tensor = self._model.embed_multimodal(**unpack(features, self._compute))[0]
        is_shallow = rows.shape[1] == self._text_width  # a sound adds nothing at deepstack's levels
        return pad(rows, (0, self._width - self._text_width)) if is_shallow else rows
