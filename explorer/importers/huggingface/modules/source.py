"""Opening a module of transformers or sentence-transformers, with its tokenizer and its files."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from explorer.devices import Device
from explorer.errors import InputError
from explorer.importers import teacher_forcing
from explorer.importers.data.binding import Given, is_instance
from explorer.importers.data.preprocessing import Preprocessing
from explorer.importers.huggingface import repositories
from explorer.importers.huggingface.hub import Repository
from explorer.importers.huggingface.modules.sentences import as_encoder, head_of, is_sentence_model
from explorer.importers.huggingface.processors.files import Folder
from explorer.importers.huggingface.processors.images import ImageProcessor
from explorer.importers.huggingface.processors.sounds import FeatureExtractor
from explorer.importers.huggingface.processors.texts import TextSettings, Tokenizer
from explorer.importers.huggingface.sentence_files import EMBEDDING
from explorer.importers.models import Model, Origin
from explorer.importers.torch.adapter import Adapter, Call
from explorer.importers.torch.cache import Record
from explorer.importers.torch.input_types import with_input_types
from explorer.importers.torch.inputs import named, parameters_of
from explorer.importers.torch.outline import outline_of
from explorer.importers.torch.snapshot import Snapshot, uncompiled
from explorer.importers.torch.source import Bound, ModuleSource
from explorer.runtime.batch_pass import Batch
from explorer.runtime.generation import IDS, MASK, decoder_inputs
from explorer.storage.files import PathLike

_RANDOM_SAMPLES = 2
_TRACED_ANSWER = 3  # Tokens.


def source_of(module: Any, *, embeds: bool = True) -> ModuleSource:
    """Return the source for any module. Unless it ``embeds``, a sentence model is its encoder."""
    if is_sentence_model(module):
        return _SentenceSource(module) if embeds else PretrainedSource(module[0].auto_model)
    return PretrainedSource(module) if is_pretrained(module) else ModuleSource(module)


def is_pretrained(module: object) -> bool:
    return is_instance(module, "transformers", "PreTrainedModel")


class PretrainedSource(ModuleSource):
    """A module of transformers. It is called by name, and a decoder is fed its own answers."""

    optional = EMBEDDING

    def preprocessing(self) -> Preprocessing:
        """Return the model's processors and class names, which hold no reference to the module."""
        model, head = self.module, head_of(self.module)
        find = functools.partial(_settings_folder, str(model.name_or_path))
        folder = Folder(find, set(parameters_of(model)))
        texts = Tokenizer(folder, head.texts if head else TextSettings())
        names = (model.config.id2label or {}) if "Classification" in type(model).__name__ else {}
        classes = [str(names.get(at, at)) for at in range(len(names))]
        images, sounds = ImageProcessor(folder), FeatureExtractor(folder)
        is_causal = model.can_generate() and not model.config.is_encoder_decoder and head is None
        causal = texts if is_causal else None
        return Preprocessing(texts, images, sounds, classes, texts.text_of, causal=causal)

    def open(
        self, checkpoint: PathLike | None, given: list[Given] | None, device: Device
    ) -> tuple[Model, Sequence[Batch]]:
        model, batches = self._read(checkpoint, given)
        graph, notes = model.graph, model.notes
        if self._decodes(list(batches[0])):
            graph = teacher_forcing.with_tokens(graph, *self._start_and_ends())
        ready, decoded = teacher_forcing.bound_with_answers(graph, batches, device)
        if decoded:
            text = self.preprocessing().text_of(ready[0][IDS][0].tolist())
            notes += (teacher_forcing.NOTE + (f". The first is {text!r}" if text else "."),)
        sources = (*model.sources, *repositories.model_files(self._folder()))
        origin = self._origin()
        return replace(model, graph=graph, notes=notes, sources=sources, origin=origin), ready

    def bind(self, given: Sequence[Given], snapshot: Snapshot) -> Bound:
        # These models swallow any keyword, and with it a misspelt mask.
        call, batches = named(self.module, given, strict=True)
        takes = parameters_of(self.module)
        if decodes := self._decodes(call.names):
            start, _ = self._start_and_ends()
            batches = [
                batch | decoder_inputs(len(batch[call.names[0]]), _TRACED_ANSWER, start)
                for batch in batches
            ]
        elif IDS in call.names and MASK in takes:
            batches = list(map(teacher_forcing.with_decoder_mask, batches))
        # A cache of keys and values is an output that no one compares.
        options = {"use_cache": False} if "use_cache" in takes else {}
        call = Call(list(batches[0]), by_name=True, options=options)
        adapter = Adapter(self.module, call, snapshot, Record(self._identity()))
        typed = with_input_types(adapter, batches, as_given=False)
        return Bound(*typed, stand_ins=(IDS, MASK) if decodes else ())

    def _random_inputs(self, snapshot: Snapshot) -> Given:
        """Return seeded tokens, or else noise as images or as sounds."""
        from PIL import Image

        rng, main, known = (
            np.random.default_rng(0),
            self.module.main_input_name,
            self.preprocessing(),
        )
        if main == "input_ids":
            count = self.module.get_input_embeddings().num_embeddings
            ids = rng.integers(count, size=(_RANDOM_SAMPLES, 16))
            return {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        assert known.images is not None
        assert known.audio is not None
        if main == "pixel_values":
            pixels = rng.integers(256, size=(_RANDOM_SAMPLES, 256, 256, 3), dtype=np.uint8)
            return known.images([Image.fromarray(each) for each in pixels])
        return known.audio(list(rng.normal(0, 0.1, (_RANDOM_SAMPLES, known.audio.rate))))

    def _folder(self) -> Path | None:
        """Return the folder that it was read from, which for an id is in Hugging Face's cache."""
        import huggingface_hub

        source = self.module.name_or_path
        if not source or Path(source).is_dir():
            return Path(source) if source else None
        with contextlib.suppress(ValueError):  # It is not an id.
            config = huggingface_hub.try_to_load_from_cache(source, "config.json")
            return Path(config).parent if isinstance(config, str) else None
        return None

    def _origin(self) -> Origin:
        model, kind = self.module, type(self.module)
        source, generation = str(model.name_or_path), getattr(model, "generation_config", None)
        place = str(Path(source).absolute()) if source and Path(source).is_dir() else source
        return Origin(
            self.name,
            f"{kind.__module__}.{kind.__name__}",
            model.config.to_dict(),
            (generation or model.config).to_dict(),
            functools.partial(_settings_folder, place),
            None if self.is_private else outline_of(model),
        )

    def _decodes(self, inputs: Sequence[str]) -> bool:
        """Whether its decoder lacks tokens. That of a classifier or a detector needs none."""
        model = self.module
        return IDS not in inputs and bool(model.config.is_encoder_decoder and model.can_generate())

    def _start_and_ends(self) -> tuple[int, list[int]]:
        """Return the token with which a decoder starts, and those with which it ends."""
        configs = getattr(self.module, "generation_config", None), self.module.config

        def setting(name: str) -> Any:
            found = (getattr(config, name, None) for config in configs)
            return next((value for value in found if value is not None), [])

        start = setting("decoder_start_token_id")
        if not isinstance(start, int):
            raise InputError("The model names no token to start from, so pass decoder_input_ids.")
        return start, np.ravel(setting("eos_token_id")).tolist()


class _SentenceSource(ModuleSource):
    """A SentenceTransformer, which is opened as its encoder with the other modules attached."""

    def preprocessing(self) -> Preprocessing:
        with self._encoder() as encoder:
            return encoder.preprocessing()

    def open(
        self, checkpoint: PathLike | None, given: list[Given] | None, device: Device
    ) -> tuple[Model, Sequence[Batch]]:
        with self._encoder() as encoder:
            return encoder.open(checkpoint, given, device)

    @contextlib.contextmanager
    def _encoder(self) -> Iterator[ModuleSource]:
        with uncompiled(self.module), as_encoder(self.module, for_export=True) as module:
            encoder = source_of(module)
            encoder.name = self.name
            yield encoder


def _settings_folder(source: str) -> Path | None:
    """Return the folder of a model's tokenizer, which for an id may have to be downloaded."""
    if source and Path(source).is_dir():
        return Path(source)
    if not source or Path(source).is_absolute():
        return None
    repository = Repository(source, None)
    paths = list(map(repository.fetch, repositories.settings_in("", repository.files)))
    return paths[0].parent if paths else None
