"""Prompts of token ids, for text models that have the tiny tokenizer."""

import json
import os
import random
import signal

from transformers import AutoTokenizer

from support import tiny

AWAIT_SUCCESSOR = ("--node-wait-s", 200)


def save_with_tokenizer(folder, tokenizer_folder, model_type, **overrides):
    AutoTokenizer.from_pretrained(tokenizer_folder).save_pretrained(folder)
    tokens = {"vocab_size": tiny.VOCABULARY, "bos_token_id": 1, "eos_token_id": tiny.EOS}
    return tiny.save_text_model(folder, model_type, **tokens | overrides)


def words(seed, length):
    """Of two with the same seed, one begins with the other."""
    generator = random.Random(seed)
    return [generator.randrange(100, 4000) for _ in range(length)]


def _request(cluster, prompt, max_tokens, fields):
    is_chat = isinstance(prompt[0], dict)
    body = {"model": cluster.model, "temperature": 0, "return_token_ids": True, "ignore_eos": True}
    body |= {"messages" if is_chat else "prompt": prompt, "max_tokens": max_tokens, **fields}
    return "/v1/chat/completions" if is_chat else "/v1/completions", body


def post(cluster, prompt, max_tokens, **fields):
    """`prompt` is token ids or messages."""
    route, body = _request(cluster, prompt, max_tokens, fields)
    return cluster.http.post(route, json=body)


def complete(cluster, prompt, max_tokens, **fields):
    """The tokens, and how many of the prompt's were cached."""
    response = post(cluster, prompt, max_tokens, **fields)
    assert response.status_code == 200, response.text
    reply = response.json()
    return reply["choices"][0]["token_ids"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def complete_through_a_kill(cluster, successor, prompt, max_tokens, **fields):
    """The tokens of an answer in whose middle the nodes of a role are killed, and (role, *flags) starts for them.

    The router needs `AWAIT_SUCCESSOR`.
    """
    route, body = _request(cluster, prompt, max_tokens, fields | {"stream": True})
    role, *flags = successor
    victims, failovers, tokens = cluster.nodes(role), cluster.metric("failovers_total"), []
    with cluster.http.stream("POST", route, json=body) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line[6:])
                assert "error" not in chunk, chunk
                tokens += chunk["choices"][0].get("token_ids") or []
            if len(tokens) > 2 and victims:
                for victim in victims:
                    os.kill(victim["pid"], signal.SIGKILL)
                for process in cluster.processes:
                    if process.pid in [victim["pid"] for victim in victims]:
                        process.wait(30)
                cluster.start(role, "--port", victims[0]["address"].rpartition(":")[2], *flags)
                victims = []
    assert cluster.metric("failovers_total") > failovers, "the answer ended before its node did"
    return tokens
