"""Any model with no adapter: its own processor, chat template and towers."""

from common.config.checkpoint import Checkpoint
from common.models.dry_run import media_faults
from common.models.family import Family, Processor
from common.models.general_processor import GeneralProcessor
from common.models.general_tower import GeneralTower
from common.models.llava_onevision import OnevisionProcessor
from common.models.minicpm import MiniCpmProcessor
from common.models.qwen_omni import OmniProcessor

_PROCESSORS: dict[str, type[GeneralProcessor]] = {
    "llava_onevision": OnevisionProcessor,
    **dict.fromkeys(("minicpmv4_6", "minicpm_ocr"), MiniCpmProcessor),
    **dict.fromkeys(("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"), OmniProcessor),
}


def processor_class(checkpoint: Checkpoint) -> type[GeneralProcessor]:
    return _PROCESSORS.get(checkpoint.config.model_type, GeneralProcessor)


def _checked_processor(checkpoint: Checkpoint) -> Processor:
    faults = media_faults(checkpoint, processor_class(checkpoint))
    processor = processor_class(checkpoint)(checkpoint)
    processor.lacking = faults
    return processor


FAMILY = Family(GeneralTower.load, _checked_processor)
