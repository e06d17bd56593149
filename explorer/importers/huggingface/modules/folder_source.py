"""Opening a Hugging Face folder. We load its module ourselves, so we may use it up."""

import gc
from dataclasses import replace
from pathlib import Path

import numpy as np
import transformers

from explorer.errors import ModelError, listing
from explorer.importers.data.binding import Given
from explorer.importers.huggingface.hub import name_of
from explorer.importers.huggingface.modules.loader import load_pretrained
from explorer.importers.huggingface.modules.mapped_weights import take_weights
from explorer.importers.huggingface.modules.sentences import attach, head_of, read_head
from explorer.importers.huggingface.modules.source import PretrainedSource
from explorer.importers.huggingface.sentence_files import EMBEDDING
from explorer.importers.models import Model
from explorer.importers.torch.adapter import Batches
from explorer.importers.torch.tensors import to_array
from explorer.progress import progress
from explorer.storage.files import PathLike


class FolderSource(PretrainedSource):
    """It can be opened once. Unless it ``embeds``, a sentence model is only its encoder."""

    is_private = True

    def __init__(self, folder: Path, *, embeds: bool = True) -> None:
        name = name_of(folder) or folder.resolve().name
        with progress(f"Loading {name}"):
            encoder, head = read_head(folder)
            loaded = load_pretrained(encoder, name, encodes=head is not None)
        if head is not None and embeds:
            attach(loaded.module, head)
            loaded.saved |= {f"{EMBEDDING}.{n}": to_array(x) for n, x in head.state_dict().items()}
        super().__init__(loaded.module, name)
        self._path, self._loaded = folder, loaded

    def _folder(self) -> Path:
        return self._path

    def _take_weights(self) -> dict[str, np.ndarray]:
        # Traced in 16 bits, its constants would be rounded, and the reference with them.
        return take_weights(self.module, self._loaded.saved)

    def _identity(self) -> object:
        """Return the library's version, the configuration and the parts, which decide the graph."""
        model = self.module
        settings = [item for item in model.config.to_dict().items() if item[0] != "_name_or_path"]
        parts = list(model.state_dict()), repr(head_of(model))
        return transformers.__version__, type(model).__name__, sorted(settings, key=str), parts

    def _read(
        self, checkpoint: PathLike | None, given: list[Given] | None
    ) -> tuple[Model, Batches]:
        model, batches = super()._read(checkpoint, given)
        blank = set(self._loaded.blank if checkpoint is None else ())
        if read := sorted(blank.intersection(x for node in model.graph.nodes for x in node.inputs)):
            raise ModelError(
                f"The checkpoint of {self.name} lacks {listing(read)}, which would be left random."
            )
        self._loaded.saved.clear()
        self.module.to("meta")
        gc.collect()  # The exporter's cycles hold the float32 weights.
        return replace(model, notes=(*model.notes, *self._loaded.notes)), batches
