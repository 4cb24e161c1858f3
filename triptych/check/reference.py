"""The model as `transformers` runs it."""

from typing import Any

import torch

from common.config.architecture import GENERAL
from common.config.checkpoint import Checkpoint
from common.models.family import family_of
from common.models.markers import audio_processor_of, begins_with_bos, find_markers
from common.models.pretrained import model_class, quietly
from triptych.check.cases import COMPLETION, Case, cases_for


class Reference:
    def __init__(self, checkpoint: Checkpoint, dtype: str, device: str) -> None:
        self._checkpoint = checkpoint
        self._processor = checkpoint.processor if checkpoint.has_tower else None
        self.tokenizer = self._processor.tokenizer if self._processor else checkpoint.load_tokenizer()
        with quietly():
            options = {"config": checkpoint.config, "dtype": dtype, "use_safetensors": True}
            folder, adapter = checkpoint.adapted or (checkpoint.folder, None)
            self._model = model_class(checkpoint).from_pretrained(folder, **options)
            if adapter:
                from peft import PeftModel

                self._model = PeftModel.from_pretrained(self._model, adapter).get_base_model()  # with its layers in it
            self._model.to(device)

    def cases(self) -> list[Case]:
        if self._processor is None:
            return cases_for((), 0) if self.tokenizer.chat_template else [COMPLETION]
        family = self._checkpoint.architecture.family
        adapter = None if family == GENERAL else family_of(self._checkpoint).processor
        markers = (
            adapter(self._checkpoint).markers if adapter else find_markers(self._processor, self._checkpoint.config)
        )
        return cases_for(markers, getattr(audio_processor_of(self._processor), "sampling_rate", 0))

    def inputs(self, case: Case) -> dict[str, Any]:
        if not case.is_chat:
            return dict(self.tokenizer(case.text, return_tensors="pt"))
        if self._processor is None:
            messages = [{"role": "user", "content": case.text}]
            return dict(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt"))
        content = [*({"type": case.kind, case.kind: ""} for _ in case.urls), {"type": "text", "text": case.text}]
        text = self._processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        has_bos = begins_with_bos(self.tokenizer, text)
        with quietly():
            out = self._processor(text=[text], return_tensors="pt", add_special_tokens=not has_bos, **case.arguments)
        return {name: value for name, value in out.items() if name != "video_metadata"}

    def logits(self, inputs: dict[str, Any], answer: list[int]) -> torch.Tensor:
        """Before each token of this answer, whatever the model would choose. Its generation config applies."""
        prompt_tokens, seen = inputs["input_ids"].shape[1], []

        def follow(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            seen.append(scores)
            chosen = torch.full_like(scores, -torch.inf)
            chosen[0, answer[tokens.shape[1] - prompt_tokens]] = 0
            return chosen

        with quietly():
            out = self._model.generate(
                **{name: self._placed(value) for name, value in inputs.items()},
                max_new_tokens=len(answer),
                do_sample=False,
                num_beams=1,
                use_cache=True,
                logits_processor=[follow],
                repetition_penalty=1.0,
                output_logits=True,
                return_dict_in_generate=True,
            )
        return torch.cat(seen or out.logits).cpu()  # Janus's `generate` calls no processor

    def _placed(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(self._model.device, self._model.dtype if value.is_floating_point() and value.ndim > 1 else None)
