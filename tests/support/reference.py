"""What `transformers` answers in float32."""

import base64
import io
import json

import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

NEAR_TIE = 1e-4


class Reference:
    compared = near_ties = 0

    def __init__(self, model, multimodal=True):
        self.multimodal = multimodal
        self.processor = AutoProcessor.from_pretrained(model)
        self.tokenizer = self.processor.tokenizer if multimodal else self.processor
        kind = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
        self.model = kind.from_pretrained(model, dtype=torch.float32)
        self._answers = {}

    def check(self, completion, messages, max_tokens, **options):
        """Assert that a completion with token ids has the reference's prompt, tokens and text."""
        prompt, expected, margins = self.generate(messages, max_tokens, **options)
        choice = completion["choices"][0]
        assert completion["prompt_token_ids"] == prompt
        Reference.compared += 1
        if choice["token_ids"] == expected:
            text = self.tokenizer.decode(expected, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            assert choice["message"]["content"] == text
            return
        parted = [i for i, (a, b) in enumerate(zip(choice["token_ids"], expected, strict=False)) if a != b]
        assert parted and margins[parted[0]] < NEAR_TIE, f"{choice['token_ids']} is not {expected}"
        Reference.near_ties += 1

    def generate(self, messages, max_tokens, mm_processor_kwargs=None, **options):
        key = json.dumps([messages, max_tokens, mm_processor_kwargs, options])
        if key not in self._answers:
            inputs = self._inputs(messages, mm_processor_kwargs or {})
            out = self.model.generate(
                **inputs,
                max_new_tokens=max_tokens,
                do_sample=False,
                use_cache=True,
                output_scores=True,
                return_dict_in_generate=True,
                **options,
            )
            prompt = inputs["input_ids"][0].tolist()
            margins = [-scores[0].topk(2).values.diff().item() for scores in out.scores]
            self._answers[key] = prompt, out.sequences[0, len(prompt) :].tolist(), margins
        return self._answers[key]

    def _inputs(self, messages, kwargs):
        if not self.multimodal:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        images, converted = [], []
        for message in messages:
            parts = message["content"]
            for part in parts:
                if part["type"] == "image_url":
                    data = base64.b64decode(part["image_url"]["url"].partition(",")[2])
                    images.append(Image.open(io.BytesIO(data)))
            converted.append({**message, "content": [p if p["type"] == "text" else {"type": "image"} for p in parts]})
        text = self.processor.apply_chat_template(converted, add_generation_prompt=True)
        return self.processor(text=text, images=[images] if images else None, return_tensors="pt", **kwargs)
