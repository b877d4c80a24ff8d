"""Train a small convolutional network on MNIST digits, entirely on one backend.

    python examples/mnist_cnn.py digits.npz --backend webgpu

The file holds `images`, uint8 of shape [n, 28, 28], and `labels`. A fifth is held out for testing.
"""

import argparse
import math
from pathlib import Path

import numpy as np

import kernelry as kr

BATCH_SIZE = 20
LEARNING_RATE = 0.04
MOMENTUM = 0.9
SHAPES = [(5, 5, 1, 8), (8,), (3, 3, 8, 16), (16,), (256, 10), (10,)]


def initial(shape: tuple[int, ...], rng: np.random.Generator) -> kr.Variable:
    """Zeros for a bias, and He's initialisation for weights."""
    scale = math.sqrt(2 / math.prod(shape[:-1])) if len(shape) > 1 else 0.0
    return kr.Variable(rng.normal(0, scale, shape).astype(np.float32))


def predict(parameters: list[kr.Variable], images: kr.Tensor) -> kr.Tensor:
    """The logits of the ten digits."""
    filter1, bias1, filter2, bias2, weights, bias = parameters
    x = kr.conv2d(images, filter1, bias1, strides=2, activation="relu")
    x = kr.conv2d(kr.max_pool(x, 2), filter2, bias2, activation="relu")
    return kr.reshape(x, (x.shape[0], -1)) @ weights + bias


def mean_loss(parameters: list[kr.Variable], images: kr.Tensor, targets: kr.Tensor) -> kr.Tensor:
    """The cross-entropy against one-hot targets."""
    return kr.sum(kr.log_softmax(predict(parameters, images)) * targets) / -images.shape[0]


def train(images: np.ndarray, labels: np.ndarray, epochs: int, seed: int) -> list[kr.Variable]:
    """Run momentum SGD, with a learning rate that falls to zero."""
    rng = np.random.default_rng(seed)
    parameters = [initial(shape, rng) for shape in SHAPES]
    velocities = [kr.Variable(kr.zeros(shape)) for shape in SHAPES]

    @kr.jit
    def step(images: kr.Tensor, targets: kr.Tensor, rate: kr.Tensor) -> kr.Tensor:
        loss, gradients = kr.value_and_grad(mean_loss)(parameters, images, targets)
        for parameter, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
            velocity.assign(MOMENTUM * velocity + gradient)
            parameter.assign(parameter - rate * velocity)
        return kr.asarray(loss)

    targets = np.eye(10, dtype=np.float32)[labels]
    steps = len(images) // BATCH_SIZE
    for epoch in range(epochs):
        batches = rng.permutation(len(images))[: steps * BATCH_SIZE].reshape(steps, BATCH_SIZE)
        losses = []
        for index, batch in enumerate(batches):
            # Shifting by up to two pixels stands in for the digits that a small set lacks.
            shifted = np.roll(images[batch], rng.integers(-2, 3, size=2), axis=(1, 2))
            rate = LEARNING_RATE * (1 - (epoch + index / steps) / epochs)
            losses.append(step(kr.asarray(shifted), kr.asarray(targets[batch]), kr.asarray(rate)))
        print(f"epoch {epoch + 1}: loss {np.mean([float(loss) for loss in losses]):.3f}")
    return parameters


def main(arguments: list[str] | None = None) -> float:
    """Train as the command line says, and return the accuracy on the held-out digits."""
    parser = argparse.ArgumentParser(description="Train a small CNN on MNIST digits.")
    parser.add_argument("data", type=Path, help="an .npz file of images and labels")
    parser.add_argument("--backend", help="a backend's name; the best that starts by default")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    try:
        with np.load(options.data) as data:
            images, labels = data["images"][..., None].astype(np.float32) / 255, data["labels"]
    except (OSError, KeyError, ValueError) as error:
        parser.error(f"cannot read images and labels from {options.data}: {error}")
    order = np.random.default_rng(options.seed).permutation(len(images))
    held_out, training = np.split(order, [len(images) // 5])

    with kr.use_backend(options.backend or kr.get_backend()), kr.fallback("error"):
        parameters = train(images[training], labels[training], options.epochs, options.seed)
        logits = kr.jit(predict)(parameters, kr.asarray(images[held_out]))
        accuracy = float(np.mean(logits.numpy().argmax(axis=1) == labels[held_out]))
        print(f"{kr.get_backend()}: {accuracy:.1%} of {len(held_out)} held-out digits")
    return accuracy


if __name__ == "__main__":
    main()
