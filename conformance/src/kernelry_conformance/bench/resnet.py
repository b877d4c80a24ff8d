"""ResNet-18's forward pass with seeded weights, in any of the benchmark's libraries."""

from collections.abc import Callable
from typing import Any

import numpy as np


def resnet18(library: Any) -> Callable[[Any], Any]:
    """The function from images to the logits of 1,000 classes."""
    random = np.random.default_rng(0)

    def layer(window: int, inputs: int, outputs: int, stride: int) -> Callable[[Any], Any]:
        values = random.standard_normal((window, window, inputs, outputs), np.float32)
        weight = library.filter(values / np.float32(np.sqrt(window * window * inputs)))
        ranges = ((-0.1, 0.1), (0.5, 1.5), (0.5, 1.5), (-0.1, 0.1))
        norm = [
            library.tensor(random.uniform(*each, outputs).astype(np.float32)) for each in ranges
        ]
        return lambda x: library.batch_norm(library.conv(x, weight, stride, window // 2), *norm)

    def block(inputs: int, outputs: int) -> Callable[[Any], Any]:
        stride = outputs // inputs
        first, second = layer(3, inputs, outputs, stride), layer(3, outputs, outputs, 1)
        shortcut = layer(1, inputs, outputs, stride) if stride > 1 else lambda x: x
        return lambda x: library.relu(second(library.relu(first(x))) + shortcut(x))

    stem = layer(7, 3, 64, 2)
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    blocks = [block(widths[n], widths[n + 1]) for n in range(8)]
    head = library.tensor(random.standard_normal((512, 1000), np.float32) / np.float32(23))
    bias = library.tensor(random.standard_normal(1000, np.float32))

    def forward(images: Any) -> Any:
        x = library.max_pool(library.relu(stem(images)))
        for each in blocks:
            x = each(x)
        return library.average_pixels(x) @ head + bias

    return forward
