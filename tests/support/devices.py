"""Tests of the GPU path take a device. On a CPU, Triton interprets the kernel and nothing is captured."""

import os
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
INTERPRET = {"TRITON_INTERPRET": "1"}
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA GPU")
interprets = pytest.mark.skipif(HAS_GPU or not find_spec("triton"), reason="needs Triton, on a machine without a GPU")
ON_GPU = [pytest.mark.gpu, needs_gpu]


def import_kernel():
    """Triton decides at its first import whether it interprets."""
    if not HAS_GPU and find_spec("triton"):
        with patch.dict(os.environ, INTERPRET):
            from common.kernels.triton import attention, layer, noise  # noqa: F401
