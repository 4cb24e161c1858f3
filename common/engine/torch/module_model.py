"""Any language model, run by its own `transformers` module over our KV pool.

A step's streams make one batch of single tokens, and each prompt's chunk a batch of its own. To the module, both look
as they do under `generate`, so its recurrent layers and its rules for positions and masks need no change.
"""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import torch

from common.config.architecture import DEFAULT_CONTEXT
from common.device.compute import Compute
from common.device.copies import upload
from common.engine.torch.kv_pool import BlockLayout, KvPool
from common.engine.torch.module_attention import PAGED, ForwardPass, PagedPass, Survey
from common.engine.torch.module_cache import PassCache, check_layers
from common.engine.torch.rotary import span_positions
from common.engine.torch.span import Span
from common.errors import UnsupportedModelError
from common.models.general_tower import placeholder_types
from common.models.pretrained import rope_index_of
from common.private_names import require_names


@dataclass(frozen=True)
class ModuleShape:
    vocabulary: int
    hidden: int
    context: int
    layout: BlockLayout


class ModuleModel:
    def __init__(self, model: Any, embedding_width: int, compute: Compute) -> None:
        """Raises UnsupportedModelError, or whatever the module raises under our attention and cache."""
        self._model, self._compute = model, compute
        self._config = text = model.config.get_text_config()
        check_layers(text)
        require_names("transformers", model.config, "_attn_implementation")
        model.config._attn_implementation = PAGED
        taken = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in ("cache", "cache_params") if name in taken), "past_key_values")
        self._types_name = next((name for name in ("mm_token_type_ids", "token_type_ids") if name in taken), None)
        self._types, self._has_mrope = placeholder_types(model.config), rope_index_of(model) is not None
        self._uncommitted: list[PassCache] = []

        survey, cache, logits = self._survey([Span([0] * 3, 0, 3, [], None)])
        if cache.updates > survey.calls:
            raise UnsupportedModelError("it computes its attention in a way of its own")
        self.kv_compute = _plain_attention(compute) if survey.has_terms else compute
        """For its attention, and so for its KV pool."""
        self._slots, self._state_tensors = survey.slots, cache.state_tensors()
        layout = BlockLayout(survey.shapes, 4 * sum(each.shape.numel() for each in self._state_tensors))
        if survey.looks_ahead or not (layout.shapes or layout.state_bytes):
            raise UnsupportedModelError("its text attends both ways, or keeps its state in a way of its own")
        self._check_state_is_read()
        self.shape = ModuleShape(logits.shape[1], text.hidden_size, _context(text), layout)
        self.attends_both_ways = self._media_attend_both_ways(embedding_width)
        self._batches_streams = self._can_batch()

    def __call__(self, spans: list[Span], kv: KvPool) -> torch.Tensor:
        """Float32 logits for the spans with a sampler. Recurrent state changes only with `commit`."""
        self._uncommitted = []
        by_index: dict[int, torch.Tensor] = {}
        for indexes in self._batches(spans):
            batch = [spans[index] for index in indexes]
            cache, typed = PassCache(self._config, batch), self.attends_both_ways and bool(batch[0].media)
            if self._state_tensors:
                self._uncommitted.append(cache)
                if batch[0].start:
                    cache.read_state(self._state_tensors, kv)
            paged = PagedPass(batch, self._queries(batch), typed, self._slots, kv, self.kv_compute)
            by_index.update(zip(indexes, self._forward(paged, cache, typed), strict=True))
        rows = [by_index[index] for index, span in enumerate(spans) if span.sampler]
        return torch.stack(rows).float() if rows else torch.empty(0, self.shape.vocabulary, device=kv.device)

    def commit(self, kv: KvPool) -> None:
        """Once nothing can fail any more, so that a failed step can be run again."""
        while self._uncommitted:
            self._uncommitted.pop().write_state(kv)

    def _batches(self, spans: list[Span]) -> list[list[int]]:
        streams, others = [], []
        for index, span in enumerate(spans):
            if self._batches_streams and 0 < span.start == span.end - 1 and not span.media:
                streams.append(index)
            else:
                others.append([index])
        return [streams, *others] if streams else others

    def _forward(self, forward_pass: ForwardPass, cache: PassCache, has_token_types: bool) -> torch.Tensor:
        spans, device = forward_pass.spans, self._compute.device
        tokens = upload(torch.tensor([span.tokens[span.start : span.end] for span in spans]), device)
        positions = upload(span_positions(spans).long().T.reshape(3, len(spans), -1), device)
        inputs = {"input_ids": tokens, "position_ids": positions if self._has_mrope else positions[0]}
        if has_token_types and self._types_name:
            inputs[self._types_name] = upload(self._token_types(spans[0]), device)

        def place_rows(decoder: Any, arguments: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
            return (arguments, _with_rows(decoder, named, spans[0])) if spans[0].media else None

        with forward_pass.running(), self._model.get_decoder().register_forward_pre_hook(place_rows, with_kwargs=True):
            out = self._model(**inputs, **{self._cache_name: cache}, use_cache=True, logits_to_keep=1)
        logits: torch.Tensor = out.logits[:, -1]
        return logits

    def _queries(self, spans: list[Span]) -> torch.Tensor:
        starts = torch.tensor([[span.start] for span in spans])
        return upload(starts + torch.arange(spans[0].end - spans[0].start), self._compute.device)

    def _token_types(self, span: Span) -> torch.Tensor:
        """Of the whole sequence. A placeholder after the last row is one that the model has generated."""
        position, rows = span.media[-1]
        types = [self._types.get(token, 0) for token in span.tokens[: position + len(rows)]]
        return torch.tensor([types + [0] * (span.end - len(types))])

    def _survey(self, spans: list[Span]) -> tuple[Survey, PassCache, torch.Tensor]:
        typed = bool(spans[0].media)
        survey, cache = Survey(spans, self._queries(spans), typed), PassCache(self._config, spans)
        return survey, cache, self._forward(survey, cache, typed)

    def _check_state_is_read(self) -> None:
        """Some layers go on from their state for one token, but begin afresh for several."""

        def logits(kind_of_ones: str | None) -> torch.Tensor:
            spans = [Span([0] * 5, 3, 5, [], None)]
            values = [torch.full((1, t.shape.numel()), float(t.kind == kind_of_ones)) for t in self._state_tensors]
            cache = PassCache(self._config, spans)
            cache.set_state(self._state_tensors, upload(torch.cat(values, dim=1), self._compute.device))
            return self._forward(Survey(spans, self._queries(spans), False), cache, False)

        if any(torch.equal(logits(kind), logits(None)) for kind in {each.kind for each in self._state_tensors}):
            raise UnsupportedModelError("its recurrent layers cannot take a prompt in chunks")

    def _media_attend_both_ways(self, width: int) -> bool:
        rows = torch.zeros(2, width, device=self._compute.device)
        spans = (Span([0, token, token, 0], 0, 4, [], None, [(1, rows)]) for token in self._types)
        return bool(self._types_name) and any(self._survey([span])[0].looks_ahead for span in spans)

    def _can_batch(self) -> bool:
        try:
            self._survey([Span([0] * 4, start, start + 1, [], None) for start in (2, 3)])
        except TypeError:  # it computes with the length of the cache
            self._compute.fall_back("one pass for each stream: the model's code takes no batch of unequal lengths")
            return False
        return True


def _plain_attention(compute: Compute) -> Compute:
    if compute.kernels or compute.uses_triton:
        compute.fall_back("attention in plain torch: the model caps its scores or has sinks")
    return replace(compute, kernels=None, uses_triton=False)


def _with_rows(decoder: Any, inputs: dict[str, Any], span: Span) -> dict[str, Any]:
    """The language model's inputs, with embeddings in place of their placeholders."""
    x = inputs.get("inputs_embeds")
    x = decoder.get_input_embeddings()(inputs["input_ids"]) if x is None else x
    is_row = torch.zeros(x.shape[:2], dtype=torch.bool, device=x.device)
    for position, rows in span.media:
        is_row[0, position - span.start : position - span.start + len(rows)] = True
    first, *deepstack = torch.cat([rows for _, rows in span.media]).to(x.dtype).split(x.shape[2], dim=1)
    inputs = inputs | {"input_ids": None, "inputs_embeds": x.masked_scatter(is_row[..., None], first)}
    return inputs | {"visual_pos_masks": is_row, "deepstack_visual_embeds": deepstack} if deepstack else inputs


def _context(config: Any) -> int:
    """Beyond its original context, LongRoPE turns by the longest sequence of a batch, and `generate` starts again."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return int(getattr(config, "max_position_embeddings", None) or DEFAULT_CONTEXT)
