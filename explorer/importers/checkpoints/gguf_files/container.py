"""The gguf package's reader, made quick enough for a vocabulary."""

from typing import Any

import gguf
import numpy as np


class Reader(gguf.GGUFReader):
    """The base class makes three ``np.memmap`` objects for each value, which is slow and large."""

    def _get(
        self, offset: int, dtype: Any, count: int = 1, override_order: Any = None
    ) -> np.ndarray:
        if override_order or self.byte_order != "I":
            return super()._get(offset, dtype, count, override_order)
        return np.ndarray(int(count), dtype, self.data, int(offset))

    def value(self, key: str) -> Any:
        """Return a value of the metadata, or None if it is absent."""
        field = self.get_field(key)
        return None if field is None else field.contents()
