"""Chat templates, each written out from a short description of its family's turns."""

import json
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Chat:
    """`system`, `user` and `assistant` are turns, with `{}` where the content goes."""

    system: str
    user: str
    assistant: str
    eos: str
    bos: str | None = None  # the tokenizer adds it
    start: str = ""  # the template writes it, even if it is also `bos`
    prompt: str | None = None  # where it is not the start of an assistant's turn
    default_system: str | None = None
    folds_system: bool = False  # the system's turn and the user's that follows are one
    drops_late_system: bool = False
    media_first: bool = False
    trims: bool = False

    def template(self, markers):
        turns = {"system": self.system.split("{}"), "user": self.user.split("{}")}
        turns["assistant"] = self.assistant.split("{}")
        prompt = turns["assistant"][0] if self.prompt is None else self.prompt
        lines = [f"set turns = {_literal(turns)}", f"set markers = {_literal(markers)}", _write(_literal(self.start))]
        if self.default_system:
            turn = _literal(self.system.replace("{}", self.default_system))
            lines += ["if messages[0]['role'] != 'system'", _write(turn), "endif"]
        is_shown = "loop.first or message['role'] != 'system'" if self.drops_late_system else "true"
        is_opened = "loop.first or loop.previtem['role'] != 'system'" if self.folds_system else "true"
        lines += ["for message in messages", f"if {is_shown}", "set turn = turns.get(message['role'], turns['user'])"]
        lines += [_write(f"turn[0] if {is_opened}"), *self._content(), _write("turn[1]"), "endif", "endfor"]
        lines += ["if add_generation_prompt", _write(_literal(prompt)), "endif"]
        return "\n".join(line if line.startswith("{{") else f"{{%- {line} -%}}" for line in lines)

    def _content(self):
        trim = " | trim" if self.trims else ""
        media = _write("markers.get(part['type'] | replace('_url', ''), '')")
        text = _write(f"part['text']{trim} if part['type'] == 'text'")
        each = "for part in message['content']"  # as vLLM recognizes a template that takes parts
        parts = [each, media, "endfor", each, text, "endfor"] if self.media_first else [each, media, text, "endfor"]
        plain = _write(f"message['content']{trim}")
        return ["if message['content'] is string", plain, "elif message['content']", *parts, "endif"]

    def but(self, **changes):
        return replace(self, **changes)


def by_role(turn, eos, assistant="assistant", **options):
    """A chat whose turns differ only in the word that stands for ROLE."""
    return Chat(*(turn.replace("ROLE", role) for role in ("system", "user", assistant)), eos, **options)


def _literal(value):
    return json.dumps(value, ensure_ascii=False)


def _write(expression):
    return f"{{{{- {expression} -}}}}"


CHATML = by_role("<|im_start|>ROLE\n{}<|im_end|>\n", "<|im_end|>")
HELPFUL_CHATML = CHATML.but(default_system="You are a helpful assistant.")
VICUNA = Chat("{} ", "USER: {} ", "ASSISTANT: {} ", "</s>", bos="<s>", prompt="ASSISTANT:", media_first=True)
LFM = CHATML.but(bos="<|startoftext|>", start="<|startoftext|>")
GRANITE = by_role("<|start_of_role|>ROLE<|end_of_role|>{}<|end_of_text|>\n", "<|end_of_text|>")
COHERE = Chat(
    *(f"<|START_OF_TURN_TOKEN|><|{role}_TOKEN|>{{}}<|END_OF_TURN_TOKEN|>" for role in ("SYSTEM", "USER", "CHATBOT")),
    "<|END_OF_TURN_TOKEN|>",
    bos="<BOS_TOKEN>",
    start="<BOS_TOKEN>",
)
IDEFICS = Chat(
    *(f"{role}: {{}}<end_of_utterance>\n" for role in ("System", "User", "Assistant")),
    "<end_of_utterance>",
    prompt="Assistant:",
)
DEEPSEEK = Chat("{}\n\n", "User: {}\n\n", "Assistant: {}</s>", "</s>", bos="<s>", prompt="Assistant:")
