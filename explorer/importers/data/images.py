"""Opening an image as upright RGB."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from explorer.errors import CorruptFileError, InputError

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = tuple(".jpg .jpeg .jfif .png .bmp .gif .webp .tif .tiff .ppm .pgm .pbm .pnm".split())
# Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")


def open_image(source: "Path | Image") -> "Image":
    from PIL import Image, ImageOps

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            if not isinstance(source, Path):
                return _as_rgb(ImageOps.exif_transpose(source), source.format)
            with Image.open(source, formats=_FORMATS) as image:
                ImageOps.exif_transpose(image, in_place=True)
                image.load()
                return _as_rgb(image, image.format)
    except MemoryError:
        raise
    except (Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
        raise InputError(
            f"{source} has more than {Image.MAX_IMAGE_PIXELS:,} pixels, the limit. Shrink it."
        ) from error
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise CorruptFileError(f"{source} is not a readable image: {error}.") from error


def _as_rgb(image: "Image", file_format: str | None) -> "Image":
    from PIL import Image

    # Pillow would clip wider greys at 255. It holds those of these formats in 32 bits.
    if image.mode.startswith("I;16") or (image.mode == "I" and file_format in ("PPM", "PNG")):
        image = Image.fromarray(((np.asarray(image, np.int32) + 128) // 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no known range, so pass it as an array")
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")
