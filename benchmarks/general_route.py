"""Decode rates of a model that is forced through its `transformers` code, beside `generate` and our own decoder."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from support import tiny
from support.cluster import Cluster
from support.media import user
from support.reference import Reference

TOKENS, ROUNDS = 128, 5


def chat(number):
    return user(f"{number}. Tell me a long story about a lighthouse.")


def median_rate(answer, streams):
    """Whole answers, with their prompts."""
    rates = []
    for round_ in range(1 + ROUNDS):
        started_s = time.perf_counter()
        with ThreadPoolExecutor(streams) as pool:
            tokens = sum(pool.map(answer, [chat(100 * round_ + stream) for stream in range(streams)]))
        rates.append(tokens / (time.perf_counter() - started_s))
    return statistics.median(rates[1:])


def generate_rate(model, dtype):
    reference = Reference(model)
    reference.model.to(getattr(torch, dtype))

    def answer(messages):
        inputs = reference.inputs(messages, {})
        out = reference.model.generate(**inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)
        return out.shape[1] - inputs["input_ids"].shape[1]

    return median_rate(answer, 1)


def cluster_rates(model, dtype, family):
    with Cluster(model, prints_log=False) as cluster:
        cluster.up("--dtype", dtype, "--family", family)
        return [median_rate(lambda each: len(cluster.tokens(each, TOKENS, ignore_eos=True)), n) for n in (1, 16)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=tiny.SMOLVLM)
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    for family in ("general", "auto"):
        one, many = cluster_rates(options.model, options.dtype, family)
        print(
            f"--family {family}: {one:.1f} tok/s for 1 stream, {many:.1f} for 16 ({many / one:.1f} times)", flush=True
        )
    print(f"generate: {generate_rate(options.model, options.dtype):.1f} tok/s for 1 stream")


if __name__ == "__main__":
    main()
