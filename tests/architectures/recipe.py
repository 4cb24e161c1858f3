"""What one architecture needs beyond the general way of shrinking."""

from dataclasses import dataclass, field, replace

from architectures.chats import CHATML, Chat


@dataclass(frozen=True)
class Recipe:
    chat: Chat = CHATML
    markers: dict = field(default_factory=dict)  # what the template writes for each kind of part
    tokens: dict = field(default_factory=dict)  # `image` gives the config's `image_token_id` or `image_token_index`
    named: dict = field(default_factory=dict)  # the same, and also the tokenizer's `image_token`
    ids: dict = field(default_factory=dict)  # other fields of the config that hold ids: a token, or a list
    controls: tuple = ()  # special tokens that none of the above shows

    config: dict = field(default_factory=dict)  # for the outermost config, and nested for those inside it
    text: dict = field(default_factory=dict)  # short for config["text_config"]
    vision: dict = field(default_factory=dict)  # short for config["vision_config"]

    gains: dict = field(default_factory=dict)  # factors for the weights whose names match these patterns

    processor: dict = field(default_factory=dict)
    tokenizer: dict = field(default_factory=dict)
    images: dict = field(default_factory=dict)  # for the image processor
    videos: dict = field(default_factory=dict)  # for the video processor
    sounds: dict = field(default_factory=dict)  # for the feature extractor
    classes: dict = field(default_factory=dict)  # of the processor and its parts, where the auto mappings do not say

    processor_of: str | None = None  # the model type to look the classes up by, where its own has none
    model_type: str | None = None  # where it is not the recipe's name

    def but(self, **changes):
        """A variant. A table is merged with this recipe's, one level deep."""
        for name, change in changes.items():
            if isinstance(change, dict):
                changes[name] = getattr(self, name) | change
        return replace(self, **changes)


def square(side):
    return {"size": {"height": side, "width": side}}


def area(side, most=200):
    """Limits on the pixels of an image whose tokens each cover `side` by `side`."""
    return {"size": {"shortest_edge": 4 * side**2, "longest_edge": most * side**2}}
