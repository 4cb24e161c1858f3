"""Which GPUs this torch can use, and why not the others. Nothing here makes a CUDA context."""

import re
import warnings

import torch

from common.device.driver import find_driver
from common.errors import StartupError, summary


def usable_gpus(device: str, indexes: range | None = None) -> tuple[list[int], str | None]:
    """Those that `--device` allows, among `indexes` or all. If `auto` finds GPUs but none will do, also the reason."""
    if device == "cpu":
        return [], None
    with warnings.catch_warnings(action="ignore"):  # torch warns at length of what we say in a line
        is_available = torch.cuda.is_available()  # `device_count` asks NVML, which answers with any driver
        count = torch.cuda.device_count() if is_available else 0
        problems = {index: _gpu_problem(index) for index in indexes or range(count) if index < count}
        problem = next(filter(None, problems.values()), None) if is_available else _driver_problem()
    if usable := [index for index, each in problems.items() if not each]:
        return usable, None
    if device != "auto":
        raise StartupError(f"--device {device} is set, but {problem or f'torch sees {count} CUDA devices'}")
    return [], problem


def has_bfloat16(index: int) -> bool:
    return torch.cuda.get_device_capability(index)[0] >= 8


def has_code_for(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Machine code (sm) runs on later GPUs of its own generation, and PTX (compute) on all later ones."""
    built = [(kind, divmod(int(number), 10)) for kind, number in re.findall(r"(sm|compute)_(\d+)", str(architectures))]
    return not built or any(  # ROCm names its own
        code <= capability and (kind == "compute" or code[0] == capability[0]) for kind, code in built
    )


def _driver_problem() -> str | None:
    driver = find_driver()
    if driver is None:
        return None
    if problem := driver.problem(torch.version.cuda):
        return problem
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"CUDA does not start ({summary(error)}). If the driver has just been updated, reboot"
    return None


def _gpu_problem(index: int) -> str | None:
    capability, architectures = torch.cuda.get_device_capability(index), torch.cuda.get_arch_list()
    if has_code_for(capability, architectures):
        return None
    return (
        f"the {torch.cuda.get_device_name(index)} has compute capability {capability[0]}.{capability[1]}, "
        f"and this torch is built for {', '.join(architectures)}. Install a torch that is built for it"
    )
