"""Downloading from the Hugging Face Hub into its cache, with errors that say what to do."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from explorer.errors import ExplorerError, FileAccessError, InputError, MissingFileError

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class Repository:
    """One commit of a model's repository. Without the Hub, it has the files that are cached."""

    def __init__(self, name: str, revision: str | None) -> None:
        import huggingface_hub  # It takes a moment to import.
        from huggingface_hub.constants import HF_HUB_ETAG_TIMEOUT

        self.name, self._revision, self._hub = name, revision, huggingface_hub
        self._folder: Path | None = None
        self._is_offline = False
        try:
            with self._explaining():
                # Unlike a listing, this call is not retried for half a minute when it fails.
                found = huggingface_hub.model_info(
                    name, revision=revision, timeout=HF_HUB_ETAG_TIMEOUT
                )
                files = [each.rfilename for each in found.siblings or ()]
                self.files = sorted(
                    files or huggingface_hub.list_repo_files(name, revision=revision)
                )
        except FileAccessError:
            self._folder, self._is_offline = self._cached_folder(), True
            if self._folder is None or not (files := _files_in(self._folder)):
                raise
            self.files = files

    def fetch(self, file: str) -> Path:
        """Download a file, unless it is cached, and return its path."""
        if file not in self.files:
            where = "is not in the cache of" if self._is_offline else "is not in"
            raise MissingFileError(f"{file} {where} the Hugging Face repository {self.name}.")
        if not self._is_offline:
            # The first file fixes the commit, so a branch that moves cannot mix two models.
            revision = self._folder.name if self._folder else self._revision
            with self._explaining():
                path = Path(self._hub.hf_hub_download(self.name, file, revision=revision))
            self._folder = path.parents[file.count("/")]
        assert self._folder is not None
        return self._folder / file

    def _cached_folder(self) -> Path | None:
        with contextlib.suppress(OSError):
            folder = self._hub.snapshot_download(
                self.name, revision=self._revision, allow_patterns=[], local_files_only=True
            )
            return Path(str(folder))
        return None

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Those of its HTTP client have no narrower base.
            raise _explained(error, self.name, self._revision) from error


def _files_in(folder: Path) -> list[str]:
    return sorted(f.relative_to(folder).as_posix() for f in folder.rglob("*") if f.is_file())


def name_of(path: Path) -> str | None:
    """Return the name of the repository to which a path in the Hub's cache belongs."""
    for folder in path.absolute().parents:
        if folder.name == "snapshots" and folder.parent.name.startswith("models--"):
            return folder.parent.name.rpartition("--")[2]
    return None


def _explained(error: BaseException, name: str, revision: str | None) -> ExplorerError:
    from huggingface_hub import errors

    # A download that fails is reported as a miss in the cache, with the reason as its cause.
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    start = f"{name} is no file here, and cannot be loaded as a Hugging Face model"
    said = " ".join(str(error).split()) or type(error).__name__
    if isinstance(error, errors.HFValidationError):
        return MissingFileError(f"{start}: {said}")
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"The Hugging Face repository {name} has no revision {revision!r}.")
    kind, advice = FileAccessError, ""
    if isinstance(error, errors.GatedRepoError):
        advice = f"It is gated: ask for access on its page, and {_LOG_IN}. "
    elif isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        kind, advice = MissingFileError, f"Check its name. If it is private, {_LOG_IN}. "
    elif status == 429:
        advice = f"The Hub's rate limit was reached: wait and try again, or {_LOG_IN}. "
    elif isinstance(error, errors.OfflineModeIsEnabled):
        kind, advice = MissingFileError, "It is not cached, and offline mode is on. "
    elif status is None and not isinstance(error, OSError):
        kind, advice = MissingFileError, "It is not cached. Check your internet connection. "
    return kind(f"{start}. {advice}The cause: {said}")
