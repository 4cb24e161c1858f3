"""vLLM's warnings under the node's name, in the node and in its ranks. logging.json installs this."""

import logging
import os

from common.telemetry.logs import LOG_VARIABLE, LogFormat, log_handler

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
    style, _, name = os.environ.get(LOG_VARIABLE, "text node").partition(" ")
    made = log_handler(name, LogFormat(style), prefix="vLLM: ")
    made.addFilter(lambda record: not str(record.msg).startswith(_EXPECTED))
    return made
