"""Random weights so large that every input and position shows in the answer."""

import re

import torch

_LAST_NORM = re.compile(r"(model\.)?((language_model|text_model|decoder)\.)?(model\.)?(decoder\.)?\w*norm\w*\.weight")

# Gains for a recipe whose answers repeat themselves, or are the same for two pictures.
SHARP_ATTENTION = {"q_proj|q_norm": 2.0}
QUIET_ATTENTION = {"o_proj|out_proj|post_attention_layernorm|post_self_attn|post_norm1": 0.4}
QUIET_MLP = {"down_proj": 0.3}
LOUD_PIXELS = {"patch_embed": 4.0}


@torch.no_grad()
def randomize(model, control_ids, gains):
    generator = torch.Generator().manual_seed(0)
    embeddings = {id(module.weight): module for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if id(parameter) in embeddings:
            parameter.copy_(noise / getattr(embeddings[id(parameter)], "embed_scale", 1))
        elif name.endswith("A_log"):  # a recurrent state that forgets slowly
            parameter.copy_(0.2 * noise - 6)
        elif _LAST_NORM.fullmatch(name):  # with gains of one sign, tied embeddings repeat the last token
            parameter.add_(noise - 1)
        elif parameter.ndim <= 1:
            parameter.add_(0.2 * noise)
        else:
            inputs = parameter.shape[-1] if "experts" in name else parameter[0].numel()
            gain = 0.8 if name.endswith("o_proj.weight") else 1.5  # else an image's many rows drown the last token
            parameter.copy_(gain * noise / inputs**0.5)
        for pattern, factor in gains.items():
            if re.search(pattern, name):
                parameter.mul_(factor)
    for name, buffer in model.named_buffers():
        if name.endswith("codebook.embed"):  # it starts as zeros, which give every sound the same codes
            buffer.copy_(torch.randn(buffer.shape, generator=generator))
    head = model.get_output_embeddings()
    if head is not None:  # so that a greedy answer neither ends early nor holds an image's token
        head.weight[[id_ for id_ in control_ids if id_ < len(head.weight)]] *= 0.25
