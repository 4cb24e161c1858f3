"""An architecture's real processor class, around a tokenizer in which each byte is a token."""

import re

import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

_WORDS = 1000
_PAD, _UNKNOWN = "<pad>", "<unk>"
_CONTROL = re.compile(r"<[^<>\s]+>|\[/?g?[A-Z_]+\]")
_PARTS = {
    "image_processor": ("images", IMAGE_PROCESSOR_MAPPING_NAMES),
    "video_processor": ("videos", VIDEO_PROCESSOR_MAPPING_NAMES),
    "feature_extractor": ("sounds", FEATURE_EXTRACTOR_MAPPING_NAMES),
    "audio_processor": ("sounds", FEATURE_EXTRACTOR_MAPPING_NAMES),
}


def make_processor(model_type, recipe):
    template = recipe.chat.template(recipe.markers)
    processor_class = getattr(hf, recipe.classes.get("processor") or PROCESSOR_MAPPING_NAMES[model_type])
    parts = {
        name: make_tokenizer(recipe, template) if "tokenizer" in name else _part(name, model_type, recipe)
        for name in processor_class.get_attributes()
    }
    processor = processor_class(**parts, **recipe.processor)
    processor.chat_template = template
    return processor


def _part(name, model_type, recipe):
    kind, mapping = _PARTS[name]
    class_name = recipe.classes.get(kind) or mapping[model_type]
    if isinstance(class_name, dict):
        class_name = class_name.get("torchvision") or class_name["pil"]
    return getattr(hf, class_name)(**getattr(recipe, kind))


def make_tokenizer(recipe, template):
    """Words that no text is cut into fill the vocabulary, and the control tokens follow them."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*alphabet, *(f"w{number}" for number in range(_WORDS - len(alphabet)))]
    backend = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    bos, eos = recipe.chat.bos, recipe.chat.eos
    controls = [_PAD, _UNKNOWN, eos, bos, *_CONTROL.findall(template), *recipe.tokens.values()]
    controls += [*recipe.named.values(), *recipe.controls]
    backend.add_special_tokens([token for token in dict.fromkeys(controls) if token])
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return hf.TokenizersBackend(
        tokenizer_object=backend,
        bos_token=bos,
        eos_token=eos,
        pad_token=_PAD,
        unk_token=_UNKNOWN,
        extra_special_tokens={f"{name}_token": token for name, token in recipe.named.items()},
        **recipe.tokenizer,
    )
