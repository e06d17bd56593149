"""The ``client=`` of an Explorer's methods. Dask is imported only when one is given."""

import contextlib
from typing import TYPE_CHECKING

from explorer.analysis.study import Study
from explorer.errors import InputError

if TYPE_CHECKING:
    from explorer.analysis.cluster.site import ClusterSite


class Clusters:
    """Remembers what each client's workers have been sent."""

    def __init__(self, study: Study, device: str, cache_bytes: int | None) -> None:
        """``device`` and ``cache_bytes`` are as the user gave them, for each worker to follow."""
        self._study, self._settings = study, (device, cache_bytes)
        self._sites: list[ClusterSite] = []

    def using(self, client: object) -> contextlib.AbstractContextManager[None]:
        if client is None:
            return contextlib.nullcontext()
        try:
            from explorer.analysis.cluster.site import ClusterSite
        except ImportError as error:
            raise InputError(
                "client must be a dask.distributed.Client, and Dask is not installed. Run "
                "`pip install '.[dask]'` in a clone of precision-explorer."
            ) from error
        self._sites = [site for site in self._sites if site.client.status != "closed"]
        site = next((site for site in self._sites if site.client is client), None)
        if site is None:
            self._sites.append(site := ClusterSite(client, self._study.station, *self._settings))
        return self._study.at(site)

    def close(self) -> None:
        """Let the workers free the model."""
        self._sites = []
