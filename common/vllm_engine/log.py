"""vLLM's warnings under the node's name, in the node and in its ranks. logging.json installs this."""

import logging
import os

from common.node.process import LAUNCHER_VARIABLE

_EXPECTED = (  # of what Triptych does on purpose
    "Using custom scheduler class",
    "Initializing KVConnectorBase_V1",
    "Initializing ECConnectorBase",
    "The global random seed is set",
    "Releasing expired KV blocks",
    "Attempted to load weight",  # once for each weight, when --dtype is not the file's
    "CPU backend doesn't allow to use `torch.set_num_threads`",
    "OMP_NUM_THREADS=",
)


def handler() -> logging.Handler:
    made, name = logging.StreamHandler(), os.environ.get(LAUNCHER_VARIABLE, "node")
    made.setFormatter(logging.Formatter(f"%(asctime)s {name}: vLLM: %(message)s", "%H:%M:%S"))
    made.addFilter(lambda record: not str(record.msg).startswith(_EXPECTED))
    return made
