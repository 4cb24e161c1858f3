"""Refuses a model that a node could not serve, or not rightly, before its weights are downloaded."""

from common.config.architecture import GENERAL, VLLM
from common.config.checkpoint import Checkpoint
from common.config.settings import EngineName, KvSettings, Settings


def check_servable(settings: Settings, checkpoint: Checkpoint) -> None:
    """Only a model that we have no code for needs torch here."""
    architecture = checkpoint.architecture
    runs_module = isinstance(settings, KvSettings) and settings.engine is EngineName.TORCH and not architecture.is_tuned
    if architecture.family == VLLM:
        from common.models.vllm import checked_processor

        checked_processor(checkpoint)
    elif runs_module or architecture.family == GENERAL:
        from common.engine.torch.dry_run import check_language_model
        from common.models.dry_run import media_faults
        from common.models.general import processor_class

        if runs_module:
            check_language_model(checkpoint, processor_class(checkpoint))
        else:
            media_faults(checkpoint, processor_class(checkpoint))
