"""The real texts and photos of ../shared/data, as the benchmarks use them."""

import csv
from pathlib import Path

import numpy as np

SHARED = Path(__file__).resolve().parents[2] / "shared"
WINDOW = 256


def _table(name, **options):
    with open(SHARED / "data" / name, newline="", encoding="utf-8") as file:
        return list(csv.reader(file, **options))[1:]


def reviews():
    """Return the sentences and their labels."""
    rows = _table("reviews.tsv", delimiter="\t", quoting=csv.QUOTE_NONE)
    return [text for text, _ in rows], np.array([int(label) for _, label in rows])


def photos():
    """Return the photos' paths and their classes."""
    rows = _table("photos.csv")
    return [SHARED / "data/photos" / row[0] for row in rows], np.array(
        [int(row[1]) for row in rows]
    )


def paragraphs():
    return (SHARED / "data/wikitext.txt").read_text(encoding="utf-8").splitlines()


def windows(model, *counts):
    """Return so many windows of token ids from the first half of the text, and from the second."""
    from transformers import AutoTokenizer

    tokenizer, lines = AutoTokenizer.from_pretrained(model), paragraphs()
    halves = lines[: len(lines) // 2], lines[len(lines) // 2 :]
    ids = (tokenizer("\n\n".join(half), verbose=False).input_ids for half in halves)
    return [np.reshape(x[: n * WINDOW], (n, WINDOW)) for x, n in zip(ids, counts, strict=True)]


def batches(ids):
    return [
        {"input_ids": x, "attention_mask": np.ones_like(x)} for x in np.split(ids, len(ids) // 2)
    ]
