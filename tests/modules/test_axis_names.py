"""The names of the free axes in a module's ONNX export."""

import numpy as np
import onnx
import pytest

import explorer


def exported_axes(module, inputs, path):
    explorer.load(module, inputs=inputs, device="cpu").export(path)
    graph = onnx.load(path).graph
    return [
        [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.output)
    ]


def test_sequences_share_a_name_only_if_they_share_a_size(torch, tmp_path):
    class Pair(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = torch.nn.Embedding(9, 4), torch.nn.Parameter(torch.ones(8, 4))

        def forward(self, input_ids, attention_mask, decoder_input_ids):
            x = (
                self.words(input_ids) * attention_mask[..., None]
                + self.places[: input_ids.shape[1]]
            )
            return self.words(decoder_input_ids) + x.mean(1, keepdim=True), torch.cat([x, x], 1)

    def batch(length, masked):
        return tuple(np.ones((3, n), np.int64) for n in (length, masked, 4))

    for name in ("converted.onnx", "cached.onnx"):
        path = tmp_path / name
        assert exported_axes(Pair(), batch(5, 5), path) == [
            ["batch", "sequence"],
            ["batch", "sequence"],
            ["batch", "decoder_sequence"],
            ["batch", "decoder_sequence", 4],
            ["batch", "2*sequence", 4],
        ]
    # The conditions of the trace are still kept, though no name shows them.
    with pytest.raises(explorer.ExplorerError, match=r"traced for .*shape\[1\] <= 8"):
        explorer.load(path, inputs=batch(9, 9), device="cpu")
    with pytest.raises(explorer.ExplorerError, match=r"traced for .*shape\[1\] == "):
        explorer.load(path, inputs=batch(5, 6), device="cpu")


def test_images_have_a_height_and_a_width(torch, tmp_path):
    images = [np.ones((2, 3, *size), np.float32) for size in ((6, 8), (7, 5))]
    assert exported_axes(torch.nn.Conv2d(3, 2, 1), images, tmp_path / "m.onnx") == [
        ["batch", 3, "height", "width"],
        ["batch", 2, "height", "width"],
    ]
