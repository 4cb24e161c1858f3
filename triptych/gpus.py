"""The GPUs that `triptych up` may use. Their memory is read in a process that ends, as it takes a CUDA context."""

import subprocess
import sys
from contextlib import suppress

import msgspec

from common.config.resources import free_memory_bytes
from common.device.driver import find_driver
from common.errors import StartupError
from triptych.memory_plan import Gpu

_INTEGRATED_SHARE = 0.75


def find_gpus(device: str, ranks: int) -> list[Gpu]:
    """Empty if the nodes are to run on the CPU. If that is a fallback, they report it themselves."""
    if device == "cpu" or (device == "auto" and find_driver() is None):  # torch takes seconds to load
        return []
    command = [sys.executable, "-P", "-m", __name__, device, str(ranks)]
    probe = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if probe.returncode:
        raise StartupError(probe.stderr.strip().rpartition("\n")[2] or "torch crashed when it looked for GPUs")
    return msgspec.json.decode(probe.stdout.splitlines()[-1], type=list[Gpu])


def _probe(device: str, ranks: int) -> list[Gpu]:
    import torch

    from common.device.cuda import has_bfloat16, usable_gpus

    first, gpus = device.partition(":")[2], []
    for index in usable_gpus(device, range(int(first), int(first) + ranks) if first else None)[0]:
        properties, free_bytes = torch.cuda.get_device_properties(index), 0
        with suppress(RuntimeError):  # it is full, or another process has it to itself
            free_bytes = torch.cuda.mem_get_info(index)[0]
        if properties.is_integrated:  # its memory is the host's, where the router and the system need some too
            free_bytes = int(_INTEGRATED_SHARE * min(properties.total_memory, free_memory_bytes()))
        gpus.append(Gpu(index, properties.name, properties.total_memory, free_bytes, has_bfloat16(index)))
    return gpus


if __name__ == "__main__":
    try:
        print(msgspec.json.encode(_probe(sys.argv[1], int(sys.argv[2]))).decode())
    except StartupError as error:
        sys.exit(str(error))
