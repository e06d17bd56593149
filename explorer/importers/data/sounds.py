"""Reading a sound file as one channel, at a model's sampling rate."""

import math
from pathlib import Path

import numpy as np

from explorer.errors import CorruptFileError, InputError, UnsupportedError
from explorer.storage.files import lfs_pointer, read_bytes

SUFFIXES = (".wav", ".flac")
MAX_SECONDS = 600
_BLOCK = 2**20  # Samples of all channels that are decoded at once.


def read_sound(path: Path, rate: int, max_samples: int | None = None) -> tuple[np.ndarray, bool]:
    """Return the wave in float32, and whether it was cut at ``max_samples``."""
    import soxr

    try:
        import soundfile
    except OSError as error:
        raise UnsupportedError(f"Sound files need the library libsndfile: {error}.") from error
    if refusal := lfs_pointer(path, read_bytes(path, 64)):
        raise refusal
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as sound:
            given, frames = sound.samplerate, sound.frames
            if max_samples:  # With a second more, for the resampler's filter.
                frames = min(frames, math.ceil((max_samples / rate + 1) * given))
            if frames > MAX_SECONDS * min(given, 384_000):
                raise InputError(
                    f"{path} lasts {frames / given:,.0f} seconds, and the limit is {MAX_SECONDS}. "
                    "Cut it into clips."
                )
            size = _BLOCK // sound.channels
            blocks = [
                sound.read(min(size, frames - start), "float32", always_2d=True).mean(1)
                for start in range(0, frames, size)
            ]
    except soundfile.LibsndfileError as error:
        raise CorruptFileError(f"{path} is not a readable sound: {error.error_string}") from error
    wave = np.concatenate([np.empty(0, np.float32), *blocks])
    if not np.isfinite(wave).all():
        raise InputError(f"{path} has samples that are not finite.")
    if given != rate and wave.size:
        wave = soxr.resample(wave, given, rate)
    if not wave.size:
        raise InputError(f"{path} is empty: it holds no sound.")
    return wave[:max_samples], len(wave) > (max_samples or len(wave))
