"""What one plain `vllm.LLM` answers. Run as a file, in vLLM's environment, it is that LLM."""

import json
import os
import sys
import tempfile
from pathlib import Path

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_V2_MODEL_RUNNER": "0",
}
# In bfloat16, its own margins move by 0.13 if it merely takes the beginning of an answer as prompt.
_NEAR_TIE = {"float32": 1e-4, "bfloat16": 0.26}


class Colocated:
    """Greedy answers to `prompts`, each token ids or messages, one at a time and with no cache.

    The first has `first_tokens`, if that is given, so that it lasts while a node is killed.
    """

    def __init__(self, model, prompts, max_tokens, dtype="float32", adapters=None, first_tokens=None, **options):
        from support.cluster import start_script

        options = {"model": str(model), "dtype": dtype, **options}
        lengths = [first_tokens or max_tokens] + [max_tokens] * (len(prompts) - 1)
        task = {"options": options, "prompts": prompts, "lengths": lengths, "adapters": adapters}
        with tempfile.TemporaryDirectory() as folder:
            path, log = Path(folder, "task.json"), Path(folder, "log")
            path.write_text(json.dumps(task, default=str))
            log.touch()
            assert start_script(__file__, path, log=log, variables=_ENVIRONMENT).wait(280) == 0, log.read_text()
            self.answers = json.loads(path.read_text())
        self._near_tie, self._max_tokens = _NEAR_TIE[dtype], max_tokens

    def tokens(self, index):
        return self.answers[index]["tokens"]

    def check(self, index, tokens):
        """Assert that these are its tokens, up to one that it found all but as likely as its own. Returns its place."""
        answer = self.answers[index]
        assert len(tokens) in (self._max_tokens, len(answer["tokens"]))
        for count, (ours, theirs, odds) in enumerate(zip(tokens, answer["tokens"], answer["logprobs"], strict=False)):
            if ours != theirs:
                margin = odds[str(theirs)] - odds.get(str(ours), -1e9)
                assert margin < self._near_tie, f"token {count} for prompt {index} is {ours}, but its odds are {odds}"
                print(f"prompt {index} parted at a near tie of {margin:.2g}, after {count} tokens")
                return count
        return len(tokens)


def _answer(options, prompts, lengths, adapters):
    import torch
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    torch.set_num_threads(1)
    fixed = {"enforce_eager": True, "enable_prefix_caching": False, "kv_cache_memory_bytes": 1 << 27}
    llm = LLM(**fixed | {"max_model_len": -1, "max_num_seqs": 4} | options)
    for prompt, length, adapter in zip(prompts, lengths, adapters or [None] * len(prompts), strict=True):
        params = SamplingParams(max_tokens=length, temperature=0, ignore_eos=True, logprobs=5, detokenize=False)
        lora = adapter and LoRARequest(adapter, 1 + adapters.index(adapter), adapter)
        if isinstance(prompt[0], int):
            (result,) = llm.generate({"prompt_token_ids": prompt}, params, lora_request=lora, use_tqdm=False)
        else:
            (result,) = llm.chat(prompt, params, lora_request=lora, use_tqdm=False)
        (output,) = result.outputs
        logprobs = [{token: each.logprob for token, each in step.items()} for step in output.logprobs]
        yield {"prompt": result.prompt_token_ids, "tokens": list(output.token_ids), "logprobs": logprobs}


if __name__ == "__main__":
    task_path = Path(sys.argv[1])
    task_path.write_text(json.dumps(list(_answer(**json.loads(task_path.read_text())))))
    os._exit(0)
