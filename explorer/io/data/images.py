"""Finding the images in a folder, and opening each as upright RGB."""

import os
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from explorer.errors import CorruptFileError, FileAccessError, InputError

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
# Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")
_MAX_DEPTH = 16


def is_image(value: object) -> bool:
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


def files_in(folder: Path) -> list[Path]:
    """Return the files beneath a folder, with 2.png before 10.png, and without hidden ones."""

    def order(path: Path) -> tuple[list[str | int], str]:
        pieces = re.split(r"([0-9]+)", path.name.casefold())
        return [int(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)], path.name

    seen: set[str] = set()

    def walk(parent: Path, depth: int) -> list[Path]:
        # A link can lead back to a folder above it.
        if (real := os.path.realpath(parent)) in seen:
            return []
        seen.add(real)
        if depth > _MAX_DEPTH:
            raise InputError(f"{folder} is nested more than {_MAX_DEPTH} folders deep.")
        found = []
        for path in sorted(parent.iterdir(), key=order):
            if not path.name.startswith(".") and path.name.lower() not in _SYSTEM_FILES:
                found += walk(path, depth + 1) if path.is_dir() else [path]
        return found

    try:
        return walk(folder, 0)
    except OSError as error:
        raise FileAccessError(f"Cannot read {error.filename}: {error.strerror}.") from error


def open_image(source: "Path | Image") -> "Image":
    from PIL import Image, ImageOps

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            if not isinstance(source, Path):
                return _as_rgb(ImageOps.exif_transpose(source))
            with Image.open(source, formats=_FORMATS) as image:
                return _as_rgb(ImageOps.exif_transpose(image))
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise CorruptFileError(f"{source} is not a readable image: {error}.") from error


def _as_rgb(image: "Image") -> "Image":
    from PIL import Image

    # Pillow would clip wider greys at 255.
    if image.mode.startswith("I;16"):
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no known range, so pass it as an array")
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image.convert("RGB")
