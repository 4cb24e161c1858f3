"""`--family vllm`: vLLM's own processor and towers, for a model that `transformers` lacks or treats otherwise.

Only this file can be imported without vLLM.
"""

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.models.family import Family, Processor, Tower
from common.models.weights import Weights


def checked_processor(checkpoint: Checkpoint) -> Processor:
    from common.models.vllm.dry_run import checked

    return checked(checkpoint)


def _tower(checkpoint: Checkpoint, weights: Weights, compute: Compute) -> Tower:
    from common.models.vllm.dry_run import check_tower
    from common.models.vllm.tower import VllmTower

    tower = VllmTower(checkpoint, weights, compute)
    check_tower(checkpoint, tower)
    return tower


FAMILY = Family(_tower, checked_processor)
