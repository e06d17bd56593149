"""Train the model of ``explorer.demo()`` on the Block engine's own autograd.

    pip install scikit-learn && python scripts/train_demo.py

It writes the model and the held-out digits into explorer/app/data, whose README credits them.
"""

import math
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

import explorer
from explorer import autograd, init, nd, nn
from explorer.app.demo import DATA

HELD_OUT = 360
EPOCHS, BATCH = 40, 64
PEAK_RATE, MOMENTUM, WEIGHT_DECAY = 0.1, 0.9, 5e-4


class ConvNorm(nn.HybridBlock):
    def __init__(self, channels: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2D(channels, size, stride, size // 2, use_bias=False)
        self.norm = nn.BatchNorm()

    def forward(self, x: nn.Tensor) -> Any:
        return self.norm(self.conv(x))


class Stage(nn.HybridBlock):
    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.first = ConvNorm(channels, 3, stride)
        self.second = ConvNorm(channels, 3)
        self.shortcut = ConvNorm(channels, 1, stride) if stride > 1 else None

    def forward(self, x: nn.Tensor) -> Any:
        y = self.second(nd.relu(self.first(x)))
        return nd.relu(y + (x if self.shortcut is None else self.shortcut(x)))


class DigitNet(nn.HybridBlock):
    def __init__(self) -> None:
        super().__init__()
        self.stem = ConvNorm(16, 3)
        self.stage1, self.stage2, self.stage3 = Stage(16, 1), Stage(32, 2), Stage(64, 2)
        self.pool = nn.GlobalAvgPool2D()
        self.head = nn.Dense(10)

    def forward(self, x: nn.Tensor) -> Any:
        features = self.stage3(self.stage2(self.stage1(nd.relu(self.stem(x)))))
        return self.head(self.pool(features))


def shifted(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Move each image by up to a pixel."""
    padded = np.pad(images, ((0, 0), (0, 0), (1, 1), (1, 1)))
    corners = rng.integers(3, size=(len(images), 2))
    return np.stack([x[:, i : i + 8, j : j + 8] for x, (i, j) in zip(padded, corners, strict=True)])


def train(net: nn.Block, images: np.ndarray, labels: np.ndarray, epochs: int) -> list[float]:
    """Run SGD with momentum on a cosine schedule, and return each epoch's mean loss."""
    rng = np.random.default_rng(0)
    learned = [p for p in net.collect_params().values() if p.grad_req != "null"]
    velocities: list[Any] = [0.0] * len(learned)
    losses = []
    for epoch in range(epochs):
        rate, total = PEAK_RATE * (1 + math.cos(math.pi * epoch / epochs)) / 2, 0.0
        for chosen in np.array_split(rng.permutation(len(images)), len(images) // BATCH):
            with autograd.record():
                scores = nd.log_softmax(net(shifted(images[chosen], rng)))
                loss = -nd.pick(scores, labels[chosen]).mean()
            loss.backward()
            total += float(loss) * len(chosen)
            for index, parameter in enumerate(learned):
                step = parameter.grad() + WEIGHT_DECAY * parameter.data()
                velocities[index] = MOMENTUM * velocities[index] + step
                parameter.set_data(parameter.data() - rate * velocities[index])
        losses.append(total / len(images))
    return losses


def main() -> None:
    digits = load_digits()
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target

    training, held_out = slice(-HELD_OUT), slice(-HELD_OUT, None)
    init.seed(0)
    net = DigitNet()
    net.initialize(init.MSRAPrelu("in", slope=0))
    losses = train(net, images[training], labels[training], EPOCHS)

    np.savez_compressed(DATA / "digits.npz", images=images[held_out], labels=labels[held_out])
    ex = explorer.load(net, inputs=images[held_out], labels=labels[held_out], device="cpu")
    print(ex.export(DATA / "digits.safetensors"))
    print(f"Loss {losses[0]:.3f} to {losses[-1]:.3f}; held-out accuracy {ex.run().accuracy:.1%}")


if __name__ == "__main__":
    main()
