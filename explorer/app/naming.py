"""What to call a model, of which the file is often just ``model.onnx``."""

from explorer.importers.models import Model


def name_of(model: Model) -> str:
    """Return the model's name, or its repository's for a file such as ``model_fp16.onnx``."""
    if model.name.partition("_")[0] != "model" or not model.sources:
        return model.name
    variant = model.name.removeprefix("model")
    for folder in model.sources[0].parents[:2]:
        if folder.name.startswith("models--"):  # In Hugging Face's cache.
            return folder.name.split("--", 2)[-1] + variant
        if folder.name not in ("", "onnx") and (folder / "config.json").is_file():
            return folder.name + variant
    return model.name
