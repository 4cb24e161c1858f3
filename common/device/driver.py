"""NVIDIA's driver, asked directly. That needs neither torch nor NVML, and makes no CUDA context."""

import ctypes
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_STUB_LIBRARY, _NO_DEVICE = 34, 100  # results of cuInit
_FIRST_RELEASES = {11: 450, 12: 525, 13: 580}  # of the driver, for each major version of CUDA
_DEVICE_FILE, _VERSION_FILE = Path("/dev/nvidiactl"), Path("/proc/driver/nvidia/version")


@dataclass(frozen=True)
class Driver:
    cuda: tuple[int, int] | None
    """The newest CUDA that it runs. None if there is a device, but no library for it."""
    release: str = ""

    def problem(self, built_for: str | None) -> str | None:
        """Why a torch for this version of CUDA cannot use it, and what to do."""
        if self.cuda is None:
            return "the NVIDIA driver's libcuda.so.1 is missing. Install the driver, or give the container its GPUs"
        if built_for is None:
            return "this build of torch has no CUDA. Install one that has"
        if self.cuda[0] >= (major := int(built_for.partition(".")[0])):
            return None
        found, cuda = f"the NVIDIA driver {self.release}".strip(), "{}.{}".format(*self.cuda)
        needed = f"driver {_FIRST_RELEASES[major]} or later" if major in _FIRST_RELEASES else "a later driver"
        return (
            f"{found} supports CUDA {cuda}, but this torch is built for CUDA {built_for}, which needs {needed}. "
            f"Update the driver, or install a torch that is built for CUDA {self.cuda[0]}"
        )


def find_driver() -> Driver | None:
    """None if this process is shown no NVIDIA GPU."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Driver(None) if _DEVICE_FILE.exists() else None
    if library.cuInit(0) in (_STUB_LIBRARY, _NO_DEVICE):
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return Driver((version.value // 1000, version.value % 1000 // 10), _release())


def _release() -> str:
    with suppress(OSError):
        if found := re.search(r"\b\d{3}\.[\d.]+", _VERSION_FILE.read_text()):
            return found[0]
    return ""
