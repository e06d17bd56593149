"""The model and data that ship with the package."""

from pathlib import Path

from explorer.app.explorer import Explorer
from explorer.app.loading import load
from explorer.storage.numpy_files import read_npz

DATA = Path(__file__).with_name("data")


def demo(*, device: str = "auto") -> Explorer:
    """Return an Explorer of a small residual CNN, on handwritten digits that it has not seen.

    The digits are E. Alpaydin and C. Kaynak's, from the UCI Machine Learning Repository.
    """
    held_out = read_npz(DATA / "digits.npz")
    return load(
        DATA / "digits.safetensors",
        inputs=held_out["images"],
        labels=held_out["labels"],
        device=device,
    )
