"""The extension for ranks that could not compile FlashInfer's kernels. vLLM imports it before it loads the model.

vLLM prefers FlashInfer's attention on some GPUs and for an fp8 cache, and passes it over only if it cannot be imported.
"""

import sys

from common.engine.vllm.rank import RankExtension

__all__ = ["RankExtension"]

for name in {"flashinfer", *(name for name in sys.modules if name.startswith("flashinfer."))}:
    sys.modules[name] = None  # type: ignore[assignment]
