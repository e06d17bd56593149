"""The tokenizer, processor and class names that Hugging Face saves beside a model file."""

from collections.abc import Callable
from pathlib import Path

from explorer.importers.data.preprocessing import Preprocessing
from explorer.importers.huggingface.processors.files import (
    PROCESSORS,
    VOCABULARIES,
    Folder,
    config_in,
    files_in,
)
from explorer.importers.huggingface.processors.images import ImageProcessor
from explorer.importers.huggingface.processors.sounds import FeatureExtractor
from explorer.importers.huggingface.processors.texts import TextSettings, Tokenizer
from explorer.importers.huggingface.sentence_files import default_prompt, folder_above


def preprocessing_beside(model: Path) -> Preprocessing:
    """Find a model file's preprocessing beside it, or a folder up, as from ``onnx/``."""
    folders = model.absolute().parents[:2]

    def find(has: Callable[[Path], object]) -> Path | None:
        return next(filter(has, folders), None)

    def config(name: str) -> dict[str, object]:
        folder = find(lambda each: files_in(each, [name]))
        return config_in(folder, name) if folder else {}

    tokenizer, processor = find(_has_tokenizer), find(_has_processor)
    sentences = config("sentence_bert_config.json")
    length = sentences.get("max_seq_length")
    settings = TextSettings(
        length if isinstance(length, int) and length > 0 else None,
        prompt=default_prompt(above) if (above := folder_above(model)) else "",
        lower_case=sentences.get("do_lower_case") is True,
    )
    words, media = Tokenizer(Folder(lambda: tokenizer), settings), Folder(lambda: processor)
    return Preprocessing(
        texts=words if tokenizer else None,
        images=ImageProcessor(media) if processor else None,
        audio=FeatureExtractor(media) if processor else None,
        classes=_class_names(config("config.json").get("id2label")),
        text_of=words.text_of if tokenizer else Preprocessing.text_of,
        sources=tuple(file.resolve() for folder in folders for file in files_in(folder)),
        causal=words if tokenizer and not above and _is_causal(config("config.json")) else None,
    )


def _is_causal(config: dict[str, object]) -> bool:
    """Go by the class that was saved, since texts are read before the graph."""
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    return name.endswith(("ForCausalLM", "LMHeadModel")) and not config.get("is_encoder_decoder")


def _has_tokenizer(folder: Path) -> bool:
    if files_in(folder, ["tokenizer.json"]):
        return True
    # A vocabulary alone does not say how to split texts.
    is_described = files_in(folder, ["tokenizer_config.json"]) or "model_type" in config_in(folder)
    return bool(is_described and files_in(folder, VOCABULARIES))


def _has_processor(folder: Path) -> bool:
    return bool(files_in(folder, PROCESSORS)) or "pretrained_cfg" in config_in(folder)


def _class_names(names: object) -> list[str]:
    if isinstance(names, dict) and set(names) == set(map(str, range(len(names)))):
        return [str(names[str(index)]) for index in range(len(names))]
    return []
