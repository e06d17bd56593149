"""The ``client=`` of an Explorer's methods. Dask is imported only when one is given."""

import contextlib
from typing import TYPE_CHECKING

from explorer.errors import InputError
from explorer.runtime.engine import Engine

if TYPE_CHECKING:
    from explorer.runtime.cluster.backend import DaskBackend


class Clusters:
    """Remembers what each client's workers have been sent."""

    def __init__(self, engine: Engine, device: str, cache_bytes: int | None) -> None:
        """``device`` and ``cache_bytes`` are as the user gave them, for each worker to follow."""
        self._engine, self._settings = engine, (device, cache_bytes)
        self._backends: list[DaskBackend] = []

    def using(self, client: object) -> contextlib.AbstractContextManager[None]:
        if client is None:
            return contextlib.nullcontext()
        try:
            from explorer.runtime.cluster.backend import DaskBackend
        except ImportError as error:
            raise InputError(
                "client must be a dask.distributed.Client, and Dask is not installed. Run "
                "`pip install '.[dask]'` in a clone of precision-explorer."
            ) from error
        self._backends = [
            backend for backend in self._backends if backend.client.status != "closed"
        ]
        backend = next((backend for backend in self._backends if backend.client is client), None)
        if backend is None:
            self._backends.append(
                backend := DaskBackend(client, self._engine.worker, *self._settings)
            )
        return self._engine.using(backend)

    def close(self) -> None:
        """Let the workers free the model."""
        for backend in self._backends:
            backend.close()
        self._backends = []
