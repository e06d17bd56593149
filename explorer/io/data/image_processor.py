"""The steps of a ``preprocessor_config.json``: resize, crop, rescale and normalise."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from explorer.errors import CorruptFileError, ExplorerError, InputError, UnsupportedError, listing

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_SIDE = 8192
_STEPS = ("do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb")
# Settings with which some processors compute something else under the same steps.
_OTHER_SETTINGS = ("keep_aspect_ratio", "include_top", "rescale_offset", "size_divisor")
_UNCROPPED_FROM = 384  # From this size on, a processor with crop_pct squeezes the whole image.
_CONVNEXT_SHARE = 224 / 256  # Its crop_pct, which some files leave null.
_BILINEAR = 2
# Other processors enlarge a "shortest_edge" by rules that their files do not state.
_BY_SHORTER_SIDE = ("Bit", "CLIP", "ConvNext", "MobileNet")


def process_images(images: Sequence["Image"], config: Mapping[str, Any], path: Path) -> np.ndarray:
    """Return ``(batch, 3, height, width)`` in float32. A step that we do not have is refused."""
    unknown = [
        key
        for key, value in config.items()
        if value and key not in _STEPS and (key.startswith("do_") or key in _OTHER_SETTINGS)
    ]
    if unknown:
        raise _unsupported(path, listing(unknown))
    try:
        pixels = [
            np.asarray(_cropped(_resized(i, config, path), config), np.float64) for i in images
        ]
        if len(shapes := {each.shape[:2] for each in pixels}) > 1:
            raise InputError(
                f"{path} leaves the images in different sizes: {listing(sorted(shapes))}. Crop "
                "them to one shape."
            )
        x = np.stack(pixels)
        if config.get("do_rescale", True):
            x *= float(config.get("rescale_factor", 1 / 255))
        if config.get("do_normalize", "image_mean" in config):
            with np.errstate(all="raise"):
                x = (x - np.array(config["image_mean"], float)) / np.array(
                    config["image_std"], float
                )
        return np.ascontiguousarray(x.transpose(0, 3, 1, 2), np.float32)
    except ExplorerError:
        raise
    except KeyError as error:
        raise CorruptFileError(f"{path} lacks the setting {error}.") from error
    except (TypeError, ValueError, ArithmeticError) as error:
        raise CorruptFileError(f"{path} has a setting that is not valid: {error}.") from error


def _resized(image: "Image", config: Mapping[str, Any], path: Path) -> "Image":
    if not config.get("do_resize", "size" in config):
        return image
    size, resample = config["size"], config.get("resample", _BILINEAR)
    kind = str(config.get("image_processor_type") or config.get("feature_extractor_type") or "")
    share = config.get("crop_pct") or (_CONVNEXT_SHARE if kind.startswith("ConvNext") else None)
    keeps_aspect = kind.startswith(_BY_SHORTER_SIDE)
    # Older files give one number, which is the shorter side to some processors only.
    if isinstance(size, int) and (share or keeps_aspect):
        size = {"shortest_edge": size}
    elif isinstance(size, int) and config.get("do_center_crop"):
        raise _unsupported(path, "a crop after a size that may be a square or the shorter side")
    if not isinstance(size, dict) or _stated(size) == {"height", "width"}:
        if share:
            raise _unsupported(path, "crop_pct with a height and a width")
        return image.resize(_width_and_height(size), resample)
    if _stated(size) != {"shortest_edge"} or (share and config.get("do_center_crop")):
        raise _unsupported(path, f"the size {size}")
    if kind and not keeps_aspect:
        raise _unsupported(path, f"{kind}'s own rule for the shorter side")
    side = size["shortest_edge"]
    if share and side >= _UNCROPPED_FROM:
        return image.resize(_width_and_height(side), resample)
    short = int(side / share) if share else side
    long = int(short * max(image.size) / min(image.size))
    wide = image.width > image.height
    image = image.resize(_width_and_height([short, long] if wide else [long, short]), resample)
    return _centre(image, side, side) if share else image


def _cropped(image: "Image", config: Mapping[str, Any]) -> "Image":
    if not config.get("do_center_crop"):
        return image
    return _centre(image, *_width_and_height(config["crop_size"]))


def _centre(image: "Image", width: int, height: int) -> "Image":
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def _stated(size: Mapping[str, Any]) -> set[str]:
    return {key for key, value in size.items() if value is not None}


def _width_and_height(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        size = size["height"], size["width"]
    height, width = (size, size) if isinstance(size, int) else size
    if not (0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE):
        raise ValueError(f"an image would become {width} × {height}, and {MAX_SIDE} is the limit")
    return width, height


def _unsupported(path: Path, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path} asks for {what}, which is not supported. Run the model's processor yourself, and "
        "pass its arrays as inputs."
    )
