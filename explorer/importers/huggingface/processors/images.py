"""Turning images into pixel values with a model's image processor."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer.errors import InputError, UnsupportedError, listing
from explorer.importers.data.preprocessing import Features
from explorer.importers.huggingface.processors.files import (
    TYPE_KEYS,
    Folder,
    config_in,
    explained,
    processor_settings,
)

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_SIDE = 8192
_GENERIC_STEPS = ("do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb")
# Settings with which some processors compute something else under the same steps.
_SPECIAL_SETTINGS = ("keep_aspect_ratio", "include_top", "rescale_offset", "size_divisor")


@dataclass
class ImageProcessor:
    folder: Folder

    def __call__(self, images: Sequence["Image"]) -> Features:
        processor = self._processor
        with explained("The image processor cannot prepare the images"):
            from transformers.utils import is_torch_available

            for image in images:
                _check_resized(image, processor)
            # Some that need PyTorch return nothing else.
            kind = "pt" if is_torch_available() else "np"
            features = processor(images=list(images), return_tensors=kind)
        return self.folder.taken(features, "images")

    @functools.cached_property
    def _processor(self) -> Any:
        return self.folder.load(_read_image_processor, "image processor")


def _read_image_processor(folder: Path) -> Any:
    import transformers
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    settings, config = processor_settings(folder, "image_processor"), config_in(folder)
    if "sampling_rate" in settings or not (settings or "pretrained_cfg" in config):
        raise ValueError("no file there says how to scale images")
    is_known = config.get("model_type") in IMAGE_PROCESSOR_MAPPING_NAMES
    if settings and not is_known and settings.keys().isdisjoint(TYPE_KEYS):
        return _untyped_image_processor(settings, folder)
    processor = transformers.AutoImageProcessor.from_pretrained(
        folder, trust_remote_code=False, local_files_only=True
    )
    # Older versions saved null for the default, on which newer ones fail.
    if getattr(processor, "crop_pct", 1) is None:
        processor.crop_pct = getattr(type(processor), "crop_pct", None)
    return processor


def _untyped_image_processor(settings: dict[str, Any], folder: Path) -> Any:
    """Return transformers' generic processor, if the settings mean the same to every model."""
    import transformers

    special = [
        key
        for key, value in settings.items()
        if value
        and key not in _GENERIC_STEPS
        and (key.startswith("do_") or key in _SPECIAL_SETTINGS)
    ]
    if isinstance(settings.get("size"), int) and settings.get("do_center_crop"):
        special.append("a size that may be a square or the shorter side")
    if special:
        raise UnsupportedError(
            f"The image processor in {folder} asks for {listing(special)}, whose meaning depends "
            'on its type. Name that in its settings, as "image_processor_type".'
        )
    steps = {"do_resize": "size" in settings, "do_normalize": "image_mean" in settings}
    settings = {"do_rescale": True, "resample": 2, **steps, **settings}
    if isinstance(settings.get("size"), int) and settings.get("max_size"):
        settings["size"] = {"shortest_edge": settings["size"], "longest_edge": settings["max_size"]}
    if settings.get("crop_pct"):
        return transformers.ConvNextImageProcessorPil.from_dict(settings)
    return transformers.PilBackend.from_dict(settings)


def _check_resized(image: "Image", processor: Any) -> None:
    """Refuse an image that would grow too large, as a thin one can when it is resized."""
    size, crop, pad = (
        dict(getattr(processor, name, None) or {}) for name in ("size", "crop_size", "pad_size")
    )
    sides = [each.get(key) or 0 for each in (size, crop, pad) for key in ("height", "width")]
    if shorter := size.get("shortest_edge"):
        longer = shorter * max(image.size) // min(image.size)
        # With a longest_edge, some processors count both in pixels of area.
        sides.append(0 if size.get("longest_edge") else longer)
    if max(sides) > MAX_SIDE:
        raise InputError(
            f"An image of {image.width} × {image.height} would be resized to {max(sides):,} pixels "
            f"a side, and the limit is {MAX_SIDE:,}."
        )
