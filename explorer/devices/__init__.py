"""The CPU (NumPy, numba) and the GPU (CuPy): the only code that knows which one is running."""

import functools
import importlib.util
import shutil
from types import ModuleType

import numpy as np

from explorer.devices.base import Array, Device
from explorer.devices.cpu.device import CPU
from explorer.devices.cuda import installation
from explorer.errors import DeviceError, InputError

__all__ = [
    "CPU",
    "Array",
    "Device",
    "device_of",
    "is_on_gpu",
    "moved",
    "namespace",
    "select_device",
]

_NO_DRIVER, _NO_DEVICE = 35, 100  # cudaErrorInsufficientDriver, cudaErrorNoDevice


class _InstallationError(DeviceError):
    """A failure that installing another CuPy package, or its libraries, may fix."""


def select_device(name: str) -> Device:
    """Return the device for ``"cpu"``, ``"gpu"`` or ``"auto"``, which prefers a working GPU."""
    if name not in ("auto", "cpu", "gpu"):
        raise InputError(f"device must be 'auto', 'cpu' or 'gpu', not {name!r}.")
    if name == "cpu":
        return CPU
    try:
        return _gpu()
    except DeviceError as error:
        if name == "auto":
            return CPU
        # Asking the driver takes a moment, so it is done only for a message that is shown.
        remedy = f". {installation.advice()}" if isinstance(error, _InstallationError) else ""
        raise DeviceError(f"Cannot use a GPU: {error}{remedy}. Or pass device='cpu'.") from error


def device_of(*arrays: Array) -> Device:
    """Return the device on which to compute with some arrays: a GPU, if any of them is there."""
    for array in arrays:
        if type(array) is not np.ndarray and is_on_gpu(array):
            return _gpu()
    return CPU


def is_on_gpu(array: object) -> bool:
    return not isinstance(array, np.ndarray) and type(array).__module__.startswith("cupy")


def moved(array: Array, device: Device) -> Array:
    """Return an array on a device, wherever it is now."""
    return array if device.owns(array) else device.upload(device_of(array).download(array))


def namespace(array: Array) -> ModuleType:
    """Return ``numpy`` or ``cupy``, whichever ``array`` belongs to."""
    return device_of(array).xp


@functools.cache
def _gpu() -> Device:
    if importlib.util.find_spec("cupy") is None:
        raise _InstallationError("CuPy is not installed")
    try:
        import cupy
    except ImportError as error:
        raise _InstallationError(f"CuPy fails to import ({error})") from error
    try:
        status = 0 if cupy.cuda.runtime.getDeviceCount() else _NO_DEVICE
    except cupy.cuda.runtime.CUDARuntimeError as error:
        status = error.status
        if status not in (_NO_DRIVER, _NO_DEVICE):
            raise DeviceError(f"the NVIDIA driver fails ({error}). Check nvidia-smi") from error
    if status == _NO_DRIVER and shutil.which("nvidia-smi"):
        raise _InstallationError("the NVIDIA driver is too old for this CuPy, or is not running")
    if status == _NO_DRIVER:
        raise DeviceError(
            "CuPy is installed, but there is no NVIDIA driver, or it is too old for this CuPy. "
            "Install a current driver, and check that nvidia-smi runs"
        )
    if status == _NO_DEVICE:
        raise DeviceError(
            "the NVIDIA driver sees no device. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    try:
        from explorer.devices.cuda.device import Gpu  # It loads cuBLAS.

        return Gpu()
    except Exception as error:  # A missing CUDA library raises any of several types.
        raise _InstallationError(f"CuPy cannot run on it ({error})") from error
