"""Loads one half of a whole `transformers` model: its towers, or its language model.

The other half keeps its modules, with blank weights that take no memory. So the model's own `forward` runs on either
half, and rows cross between them where it calls its language model.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any

import torch
import transformers
from torch import nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.errors import StartupError, summary
from common.kernels.modules import accelerate, quantize_in_torch
from common.kernels.packed_attention import pack_attention
from common.models.weights import Weights
from common.private_names import require_names

_MEDIA_CLASSES = "ImageTextToText", "MultimodalLM", "Seq2SeqLM", "CausalLM"


class Half(Enum):
    TOWERS = "towers"
    LANGUAGE = "language model"


def model_class(checkpoint: Checkpoint) -> Any:
    config = checkpoint.config
    for kind in _MEDIA_CLASSES if checkpoint.has_tower else ("CausalLM",):
        auto_class = getattr(transformers, f"AutoModelFor{kind}")
        require_names("transformers", auto_class, "_model_mapping")
        if checkpoint.trusts_code and (own := getattr(config, "auto_map", {}).get(auto_class.__name__)):
            return get_class_from_dynamic_module(own, checkpoint.folder)
        if type(config) in auto_class._model_mapping:
            return auto_class._model_mapping[type(config)]
    raise StartupError(f"{checkpoint.architecture.name} generates no text")


def rope_index_of(model: Any) -> Any:
    """Its function for M-RoPE's positions, which needs no weights. None if it has one position for each token."""
    return getattr(model.base_model, "get_rope_index", None)


def load_half(checkpoint: Checkpoint, weights: Weights, compute: Compute, half: Half) -> Any:
    if weights.are_dummy:
        model = without_weights(checkpoint)
        fill_vectors(model)
        keep_half(model, half, compute.device)
        fill_matrices(model, lambda name, meta: weights.get(name, meta.shape).to(compute.dtype))
    else:
        model = _read_half(checkpoint, compute, half)
    model.to(compute.device).requires_grad_(False).eval()
    if compute.kernels:
        accelerate(model, compute.kernels, may_mask=True)
    elif compute.int8:
        quantize_in_torch(model, compute.int8)
    if half is Half.TOWERS:
        pack_attention(model, compute.device, compute.dtype)
    return model


def without_weights(checkpoint: Checkpoint) -> Any:
    """The whole model on the meta device."""
    with torch.device("meta"):
        return model_class(checkpoint)(_plain_config(checkpoint)).requires_grad_(False).eval()


def fill_vectors(model: Any) -> None:
    """For a model on the meta device. Vectors and buffers get the values that the model starts its training with."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.ndim < 2:
                setattr(module, name, nn.Parameter(torch.ones_like(parameter, device="cpu"), False))
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model.initialize_weights()


def fill_matrices(model: Any, make: Callable[[str, torch.Tensor], torch.Tensor]) -> None:
    for path, module in model.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_meta:
                setattr(module, name, nn.Parameter(make(f"{path}.{name}", parameter), False))


def keep_half(model: Any, half: Half, device: torch.device) -> None:
    """Blank out the other half."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    if decoder is model or decoder is model.base_model:
        return
    language = {*decoder.modules(), *(head.modules() if head else ())}
    for module in model.modules():
        own = list(module.named_parameters(recurse=False))
        if not own or (module in language) == (half is Half.LANGUAGE):
            continue
        module._is_hf_initialized = True  # or `from_pretrained` would write to the blanks
        for name, parameter in own:
            blank: Any = torch.zeros((), dtype=parameter.dtype, device=device).expand(parameter.shape)
            blank._is_hf_initialized = True
            delattr(module, name)
            setattr(module, name, blank)
    names = dict(model.named_parameters(remove_duplicate=False))
    require_names("transformers", model, "all_tied_weights_keys")
    model.all_tied_weights_keys = {
        name: source for name, source in model.all_tied_weights_keys.items() if name in names
    }


def _plain_config(checkpoint: Checkpoint) -> Any:
    """Only the language model can be quantized, and then we do not load it."""
    config = copy.deepcopy(checkpoint.config)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    return config


def _read_half(checkpoint: Checkpoint, compute: Compute, half: Half) -> Any:
    """Through `from_pretrained`, which knows how each checkpoint names and fuses its weights."""
    whole = model_class(checkpoint)

    def construct(self: Any, config: Any) -> None:
        whole.__init__(self, config)
        keep_half(self, half, compute.device)

    halved: Any = type(whole.__name__, (whole,), {"__init__": construct, "__module__": whole.__module__})
    options = {"config": _plain_config(checkpoint), "dtype": compute.dtype, "use_safetensors": True}
    try:
        with quietly():  # it would list the other half's weights as unexpected
            model, info = halved.from_pretrained(checkpoint.folder, output_loading_info=True, **options)
    except (OSError, RuntimeError, ValueError) as error:
        raise StartupError(f"cannot load the {half.value} of {checkpoint.id.name}: {summary(error)}") from error
    if info["missing_keys"]:  # which it has filled with noise
        raise StartupError(f"the weights of {checkpoint.id.name} lack {min(info['missing_keys'])}")
    loaded = {name.rpartition(".")[0] for name, _ in model.named_parameters()}
    scales = [name for name in info["unexpected_keys"] if name.rpartition(".")[0] in loaded]
    if scales and checkpoint.architecture.is_quantized:
        raise StartupError(f"{min(scales)} is quantized, and only vLLM's language model can be")
    return model


@contextmanager
def quietly() -> Iterator[None]:
    logs = transformers.logging
    verbosity = logs.get_verbosity()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(verbosity)
