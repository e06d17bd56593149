"""Tensors that integer kernels pass on take a byte for each value."""

from tests.support import f32, node


def test_results_of_integer_convolutions_count_as_bytes(explore, rng):
    nodes = [node("Conv", "x up", "a"), node("Conv", "a mix", "b"), node("Conv", "b down", "y")]
    shapes = {"up": (32, 1), "mix": (32, 32), "down": (1, 32)}
    weights = {name: f32(rng.normal(size=(*shape, 1, 1))) for name, shape in shapes.items()}
    ex = explore(nodes, {"x": f32(rng.normal(size=(1, 1, 5, 5)))}, weights, target="onnxruntime")
    assert ex.run().memory.activations == 2 * 32 * 25 * 4
    ex.set("*", weights="int8", inputs="uint8")
    assert ex.run().memory.activations == 2 * 32 * 25
