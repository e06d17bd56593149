"""Which CuPy a machine needs, and how to get there from what is installed."""

import contextlib
import subprocess
from importlib import metadata
from typing import NamedTuple

_QUERY = ("nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader")
_CLONE = "in a clone of precision-explorer"


class _Hardware(NamedTuple):
    capability: float
    driver: int


# The least that each CUDA supports. The "CUDA Version" of nvidia-smi tells only of the driver.
_LEAST = {13: _Hardware(7.5, 580), 12: _Hardware(5.0, 525)}


def advice() -> str:
    """Say what to install. It never leads to two packages of CuPy, which overwrite each other."""
    hardware, installed = _hardware(), sorted(set(_cupy_packages()))
    usable = [
        cuda
        for cuda, least in _LEAST.items()
        if not hardware or all(own >= needed for own, needed in zip(hardware, least, strict=True))
    ]
    if hardware and not usable:
        return (
            f"CuPy needs compute capability {_LEAST[12].capability} and driver "
            f"{_LEAST[12].driver}, but {_described(hardware)}"
        )
    if not installed:
        return f"Install it with {_extra(hardware, usable)}"
    names = " ".join(installed)
    unfit = {f"cupy-cuda{cuda}x" for cuda in (11, *_LEAST) if cuda not in usable}
    if len(installed) > 1 or names in unfit:
        why = (
            "overwrite each other" if len(installed) > 1 else "does not support this GPU or driver"
        )
        return (
            f"{' and '.join(installed)} {why}. Run `pip uninstall {names}`, and then "
            f"{_extra(hardware, usable)}"
        )
    if not names.startswith("cupy-cuda"):
        return f"Keep {names}, and update it to 14 or later with the tool that installed it"
    return f"Keep {names}, and add its CUDA libraries with `pip install '{names}[ctk]>=14'`"


def _extra(hardware: _Hardware | None, usable: list[int]) -> str:
    if hardware is None:
        return (
            f"`pip install '.[cuda12]'` {_CLONE}. '.[cuda13]' needs compute capability "
            f"{_LEAST[13].capability} and driver {_LEAST[13].driver}, so it does not run on a V100"
        )
    return f"`pip install '.[cuda{usable[0]}]'` {_CLONE}, since {_described(hardware)}"


def _described(hardware: _Hardware) -> str:
    return f"this GPU has compute capability {hardware.capability} and driver {hardware.driver}"


def _hardware() -> _Hardware | None:
    """Return the oldest GPU, or None if the driver does not say."""
    with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError):
        text = subprocess.run(_QUERY, capture_output=True, text=True, timeout=10, check=True).stdout
        rows = (line.split(",") for line in text.strip().splitlines())
        return min(_Hardware(float(gpu), int(driver.split(".")[0])) for gpu, driver in rows)
    return None


def _cupy_packages() -> list[str]:
    return [name.replace("_", "-") for name in metadata.packages_distributions().get("cupy", ())]
