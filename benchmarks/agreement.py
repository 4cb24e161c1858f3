"""How closely Triptych's bfloat16 and int8 follow the float32 reference, beside `transformers`' own bfloat16.

The reference answers a question about each photograph greedily. The others are then fed its answer, and each of their
next tokens is compared with its own. Exits with 1 if our bfloat16 agrees less often or diverges more than
`transformers`', or if int8 agrees on less than 97%.
"""

import argparse
import sys

import torch
from compute import load
from PIL import Image
from transformers import AutoModelForImageTextToText

from common.engine.sampling.sampler import Sampler
from common.engine.torch.span import Span
from common.models.features import as_features
from common.scheduling.blocks import blocks_for
from common.scheduling.sampling_params import SamplingParams
from triptych.bench.inputs import sample_photographs

_MORE_PHOTOGRAPHS = ("camera.png", "coins.png", "hubble_deep_field.jpg", "retina.jpg", "brick.png")
_QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this in detail."}]}]


def prepare(processor, path, is_split):
    """The inputs of `transformers`, and the same tiles as 8-bit pixels."""
    text, images = (
        processor.apply_chat_template(_QUESTION, add_generation_prompt=True),
        [[Image.open(path).convert("RGB")]],
    )
    options = {"do_image_splitting": is_split, "return_tensors": "pt"}
    tiles = processor.image_processor(images, do_rescale=False, do_normalize=False, **options)["pixel_values"][0]
    return processor(text=[text], images=images, **options), tiles.byte()


def reference_answer(model, inputs, count):
    """The prompt with its answer, and the logits that each token of the answer was chosen from."""
    out = model.generate(
        **inputs, max_new_tokens=count, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return out.sequences[0].tolist(), torch.cat(out.logits)


def their_logits(model, inputs, tokens, count):
    pixels = inputs["pixel_values"].to(model.dtype)
    return model(input_ids=torch.tensor([tokens[:-1]]), pixel_values=pixels, logits_to_keep=count).logits[0].float()


def our_logits(tower, engine, tiles, tokens, count, image_token):
    """A prefill and then decode steps. Embeddings are rounded to the dtype that they travel in."""
    embeddings = [tower([as_features(tile)])[0].to(engine.compute.dtype) for tile in tiles]
    places = [place for place, token in enumerate(tokens[:-count]) if token == image_token]
    media = list(zip(places[:: len(embeddings[0])], embeddings, strict=True))
    blocks, sampler = list(range(blocks_for(len(tokens)))), Sampler(SamplingParams(1), 1)
    spans = [Span(tokens, 0, len(tokens) - count, blocks, sampler, media)]
    spans += [Span(tokens, at, at + 1, blocks, sampler) for at in range(len(tokens) - count, len(tokens) - 1)]
    return torch.cat([engine.logits([span]) for span in spans])


def report(name, logits, exact):
    """Returns the count of tokens that differ, and the mean divergence."""
    misses = int((logits.argmax(1) != exact.argmax(1)).sum())
    ours, theirs = logits.double().log_softmax(1), exact.double().log_softmax(1)
    divergence, error = float((theirs.exp() * (theirs - ours)).sum(1).mean()), (logits - exact).square().mean().sqrt()
    agreed = f"{len(exact) - misses} of {len(exact)} ({1 - misses / len(exact):.2%})"
    print(f"{name:13} top-1 {agreed}, mean KL {divergence:.2e}, RMS logit error {error:.4f}")
    return misses, divergence


def main(options):
    (checkpoint, tower, engine), (_, *quantized) = load(), load("int8")
    reference, peer = (
        AutoModelForImageTextToText.from_pretrained(checkpoint.folder, dtype=dtype)
        for dtype in (torch.float32, torch.bfloat16)
    )
    paths = sample_photographs()
    paths += [paths[0].with_name(name) for name in _MORE_PHOTOGRAPHS]
    cases = [(path, False) for path in paths[: options.whole]] + [(path, True) for path in paths[: options.split]]
    exact, ours, int8, theirs = [], [], [], []
    for path, is_split in cases:
        inputs, tiles = prepare(checkpoint.processor, path, is_split)
        tokens, logits = reference_answer(reference, inputs, options.tokens)
        exact.append(logits)
        ours.append(our_logits(tower, engine, tiles, tokens, len(logits), checkpoint.config.image_token_id))
        int8.append(our_logits(*quantized, tiles, tokens, len(logits), checkpoint.config.image_token_id))
        if not options.no_peer:
            theirs.append(their_logits(peer, inputs, tokens, len(logits)))
        print(f"{path.name}: {len(tiles)} tiles, {len(logits)} tokens", flush=True)
    print(engine.compute)
    our_misses, our_divergence = report("Triptych", torch.cat(ours), torch.cat(exact))
    int8_misses, _ = report("Triptych int8", torch.cat(int8), torch.cat(exact))
    is_close = int8_misses <= 0.03 * sum(map(len, exact))
    if theirs:
        their_misses, their_divergence = report("transformers", torch.cat(theirs), torch.cat(exact))
        is_close &= our_misses <= their_misses and our_divergence <= their_divergence
    return int(not is_close)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whole", type=int, default=10, help="photographs that are seen as one tile, up to 10")
    parser.add_argument("--split", type=int, default=1, help="photographs that are split into tiles, up to 10")
    parser.add_argument("--tokens", type=int, default=96, help="the most tokens in an answer")
    parser.add_argument("--no-peer", action="store_true", help="without transformers' bfloat16, which may be slow")
    sys.exit(main(parser.parse_args()))
