"""Tries a language model on the torch engine before its weights are fetched.

A hollow copy answers sample prompts, once under `generate` and once in chunks and batches over a KV pool. It is served
only if the logits are the same.
"""

import dataclasses
from typing import Any

import torch
from msgspec.structs import replace

from common.config.checkpoint import Checkpoint
from common.engine.sampling.sampler import Sampler
from common.engine.torch.kv_pool import KvPool
from common.engine.torch.module_model import ModuleModel
from common.engine.torch.span import Span
from common.errors import UnsupportedModelError
from common.models.dry_run import MEDIA, PLAIN_CPU, DryRun, Sample, are_close, refusing
from common.models.general_processor import GeneralProcessor
from common.models.pretrained import Half
from common.models.verdicts import Faults, remembered
from common.scheduling.blocks import blocks_for
from common.scheduling.sampling_params import SamplingParams

_TEXT = list(range(10, 50))
_NEW_TOKENS = 3
_GREEDY = Sampler(SamplingParams(1, temperature=0), 1)


def check_language_model(checkpoint: Checkpoint, processor_class: type[GeneralProcessor]) -> None:
    """Raises StartupError with the reason."""

    def run() -> Faults:
        dry_run = DryRun(checkpoint, processor_class)
        samples: list[Sample] = []
        if checkpoint.has_tower:
            samples, faults = dry_run.samples()
            remembered(MEDIA, checkpoint, lambda: faults)  # or the router and each encoder would try them again
        samples.append(Sample({"input_ids": torch.tensor([_TEXT])}, _TEXT, [], None))
        with refusing(checkpoint, "the torch engine", "--engine vllm may run it"):
            model = ModuleModel(
                dry_run.half(Half.LANGUAGE), checkpoint.embedding_width, dataclasses.replace(PLAIN_CPU, fallbacks=[])
            )
            for sample in samples:
                tokens, expected = _generate(dry_run.model, sample)
                if not are_close(_paged_logits(model, sample, tokens), expected):
                    raise UnsupportedModelError("its logits differ from those of transformers in a dry run")
        return {}

    remembered("language model", checkpoint, run)


def _generate(model: Any, sample: Sample) -> tuple[list[int], torch.Tensor]:
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    out = model.generate(**sample.inputs, **lengths, use_cache=True, output_logits=True, return_dict_in_generate=True)
    return out.sequences[0].tolist(), torch.cat(out.logits)


def _paged_logits(model: ModuleModel, sample: Sample, tokens: list[int]) -> torch.Tensor:
    """The prompt goes in two chunks. Then each token is computed beside another sequence."""
    layout, prompt = model.shape.layout, len(sample.token_ids)
    size = blocks_for(len(tokens)) + layout.state_blocks(PLAIN_CPU.dtype)
    kv = KvPool(2 * size, layout, PLAIN_CPU, shared=False)
    delta = 0 if sample.positions is None else int(sample.positions.max()) + 1 - prompt

    def span(first_block: int, start: int, end: int) -> Span:
        blocks = list(range(first_block, first_block + size))
        state = blocks[blocks_for(len(tokens)) :]
        return Span(tokens, start, end, blocks, _GREEDY, position_delta=delta, state_from=state, state_to=[state])

    def chunk(start: int, end: int) -> Span:
        media = [(position, rows) for position, rows in sample.media if start <= position < end]
        positions = None if sample.positions is None else sample.positions[:, start:end]
        return replace(span(0, start, end), media=media, mrope_positions=positions)

    cut = sample.media[-1][0] if sample.media else prompt // 2
    steps = [[chunk(0, cut)] if cut else [], [chunk(cut, prompt)]]
    steps += [[span(0, position, position + 1)] for position in range(prompt, len(tokens) - 1)]
    logits = []
    for number, spans in enumerate(steps):
        logits.append(model([replace(span(size, number, number + 1), tokens=_TEXT), *spans], kv)[-1])
        model.commit(kv)
    return torch.stack(logits[1:])
