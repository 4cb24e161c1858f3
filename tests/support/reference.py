"""What `transformers` answers in float32."""

import base64
import io
import json

import av
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoProcessor
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE
from transformers.video_utils import VideoMetadata

from support import clips

NEAR_TIE = 1e-4


class Reference:
    compared = near_ties = 0

    def __init__(self, model):
        self.processor = AutoProcessor.from_pretrained(model)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        config = AutoConfig.from_pretrained(model)
        config = getattr(config, "thinker_config", config)
        name = (
            config.architectures[0] if config.architectures else type(config).__name__[:-6] + "ForConditionalGeneration"
        )
        self.model = getattr(transformers, name).from_pretrained(model, config=config, dtype=torch.float32)
        self._answers = {}

    def check(self, completion, messages, max_tokens, **options):
        """Assert that a completion with token ids has the reference's prompt, tokens and text."""
        choice = completion["choices"][0]
        assert completion["prompt_token_ids"] == self.generate(messages, max_tokens, **options)[0]
        self.check_tokens(choice["token_ids"], messages, max_tokens, **options)
        if choice["token_ids"] == self.generate(messages, max_tokens, **options)[1]:
            text = self.tokenizer.decode(
                choice["token_ids"], skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            assert choice["message"]["content"] == text

    def check_tokens(self, tokens, messages, max_tokens, **options):
        _, expected, margins = self.generate(messages, max_tokens, **options)
        Reference.compared += 1
        if tokens != expected:
            parted = [i for i, (a, b) in enumerate(zip(tokens, expected, strict=False)) if a != b]
            assert parted and margins[parted[0]] < NEAR_TIE, f"{tokens} is not {expected}"
            Reference.near_ties += 1

    def generate(self, messages, max_tokens, mm_processor_kwargs=None, **options):
        key = json.dumps([messages, max_tokens, mm_processor_kwargs, options])
        if key not in self._answers:
            inputs = self.inputs(messages, mm_processor_kwargs or {})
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

    def inputs(self, messages, kwargs):
        if self.tokenizer is self.processor:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        files, converted = {"image": [], "video": [], "audio": []}, []
        for message in messages:
            converted.append({**message, "content": []})
            for part in message["content"]:
                if part["type"] != "text":
                    kind, source = part["type"].replace("input_", "").replace("_url", ""), part[part["type"]]
                    files[kind].append(base64.b64decode(source.get("data") or source["url"].partition(",")[2]))
                    part = {"type": kind, kind: ""}
                converted[-1]["content"].append(part)
        is_smol, template = self.model.config.model_type in ("smolvlm", "idefics3"), None
        if files["image"]:
            images = [Image.open(io.BytesIO(data)) for data in files["image"]]
            kwargs = {"images": [images], **kwargs}
        if files["audio"]:
            kwargs = {"audio": list(map(clips.samples, files["audio"])), "sampling_rate": clips.RATE, **kwargs}
        if files["video"]:
            videos, metadata = map(list, zip(*map(_video, files["video"]), strict=True))
            has_rate = "num_frames" in kwargs or not self.model.config.model_type.startswith("qwen")
            rate = {} if has_rate else {"fps": 2}
            kwargs = {"videos": [videos] if is_smol else videos, "video_metadata": metadata, **rate, **kwargs}
            kwargs["do_sample_frames"] = is_smol or not has_rate or "num_frames" in kwargs
            template = DEFAULT_CHAT_TEMPLATE if is_smol else None
        text = self.processor.apply_chat_template(converted, chat_template=template, add_generation_prompt=True)
        has_bos = self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)
        inputs = self.processor(text=[text], return_tensors="pt", add_special_tokens=not has_bos, **kwargs)
        inputs.pop("video_metadata", None)
        return inputs


def _video(data):
    with av.open(io.BytesIO(data)) as container:
        fps = float(container.streams.video[0].average_rate)
    frames = clips.played(data)
    return frames, VideoMetadata(len(frames), fps, duration=len(frames) / fps, frames_indices=list(range(len(frames))))
