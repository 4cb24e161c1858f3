"""A checksum for a model. It reads all KV through the block table, so any wrong byte changes the answer."""

from functools import partial
from types import SimpleNamespace
from zlib import crc32

import numpy as np
import torch

from common.device.compute import Compute
from common.identity import Features, ModelId, piece_key
from common.scheduling.blocks import BLOCK_TOKENS
from common.transfer.pages import Pages
from common.wire import Modality, Tensor
from router.request import Piece

MODEL, VOCABULARY, CONTEXT = ModelId("checksum", "1"), 1000, 192
COMPUTE = Compute(torch.device("cpu"), torch.float32, None, [])
POISON = VOCABULARY - 1
"""A node that decodes dies of a prompt that begins with it."""


def piece(content, rows):
    features = Features(Tensor("uint8", [2], bytes([content, rows])))
    return Piece(features, rows, modality=Modality.IMAGE, key=piece_key(MODEL, Modality.IMAGE, features))


def _embedding(features):
    content, rows = features.main.data
    return [float(VOCABULARY + 100 * content + row) for row in range(rows)]


def _tower(batch):
    return [torch.tensor(_embedding(features))[:, None] for features in batch]


CHECKPOINT = SimpleNamespace(id=MODEL, has_tower=True, embedding_width=1, step_parameters=10**10)
FAMILY = SimpleNamespace(tower=lambda *_: _tower)


def _kv(before, value):
    return (31 * int(before) + int(value) + 1) % 2**31


def _token(kv):
    return crc32(np.asarray(kv, np.int64).tobytes()) % VOCABULARY


def answer(prompt, max_tokens):
    values, kv, output = list(prompt.token_ids), [0], []
    for position, each in prompt.pieces:
        values[position : position + each.rows] = _embedding(each.features)
    for value in values:
        kv.append(_kv(kv[-1], value))
    while len(output) < max_tokens:
        output.append(_token(kv[1:]))
        kv.append(_kv(kv[-1], output[-1]))
    return output


class ModelRunner:
    shape = SimpleNamespace(vocabulary=VOCABULARY, hidden=64)
    kv_format, state_blocks, attends_both_ways, kv_token_bytes = None, 0, False, 8
    grammars = SimpleNamespace(constraint=lambda *_: None)

    def __init__(self, on_poison, _checkpoint, _weights, compute, settings, max_batch=0, **_):
        self.compute, self.blocks, self.max_tokens = compute, settings.kv_cache_size, CONTEXT
        self.kv = Pages(self.blocks, 8 * BLOCK_TOKENS, compute.device)
        self._slots, self._on_poison = self.kv.data.numpy().view(np.int64), max_batch and on_poison

    def calibrate(self, profiler, steps):
        for count, tokens in steps:
            profiler.record(count * tokens, 0.01)

    def launches_at_once(self, spans):
        return all(span.sampler and span.end - span.start == 1 for span in spans)

    def launch(self, spans):
        return partial(self.step, spans)

    def step(self, spans):
        tokens = []
        for span in spans:
            if span.tokens[0] == POISON and self._on_poison:
                self._on_poison()
            media = {start + row: value for start, rows in span.media for row, (value,) in enumerate(rows.tolist())}
            kv = self._slots[span.blocks].ravel()[: span.start].tolist()
            for position in range(span.start, span.end):
                kv.append(_kv(kv[-1] if kv else 0, media.get(position, span.tokens[position])))
                self._slots[span.blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS] = kv[-1]
            tokens += [_token(kv)] if span.sampler else []
        self.logprobs = [None] * len(tokens)
        return tokens
