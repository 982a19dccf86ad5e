"""A two-layer classifier, generated data for it, and a client's local training, in NumPy."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from monitor.diff.tensor import Array

Optimizer = Literal["sgd", "momentum", "adam"]

CLASSES = 10
_CLUSTERS_PER_CLASS = 3
_SEPARATION = 3.0  # the length of a cluster's centre, in units of the scatter around it
_BATCH = 32
_LEARNING_RATES = {"sgd": 0.1, "momentum": 0.03, "adam": 0.005}


class Examples(NamedTuple):
    features: Array
    labels: Array


@dataclass(frozen=True, slots=True)
class Network:
    """The weights are one flat float32 vector, of which the tensors are views."""

    features: int
    hidden: int

    @property
    def size(self) -> int:
        return (self.features + 1) * self.hidden + (self.hidden + 1) * CLASSES

    def tensors(self, flat: Array) -> dict[str, Array]:
        first = self.features * self.hidden
        second = first + self.hidden
        return {
            "hidden.weight": flat[:first].reshape(self.features, self.hidden),
            "hidden.bias": flat[first:second],
            "output.weight": flat[second:-CLASSES].reshape(self.hidden, CLASSES),
            "output.bias": flat[-CLASSES:],
        }

    def initial(self, rng: np.random.Generator) -> Array:
        flat = np.zeros(self.size, np.float32)
        for tensor in self.tensors(flat).values():
            if tensor.ndim == 2:
                tensor[:] = rng.standard_normal(tensor.shape) / np.sqrt(len(tensor))
        return flat

    def accuracy(self, flat: Array, data: Examples) -> float:
        w1, b1, w2, b2 = self.tensors(flat).values()
        return float(np.mean((np.maximum(data.features @ w1 + b1, 0) @ w2 + b2).argmax(axis=1) == data.labels))

    def train(
        self, start: Array, data: Examples, optimizer: Optimizer, full_batch: bool, rng: np.random.Generator
    ) -> Array:
        """One epoch of cross-entropy, with an optimizer that starts afresh, as is usual in a federation."""
        flat, gradient, first, second = start.copy(), np.empty_like(start), np.zeros_like(start), np.zeros_like(start)
        (w1, b1, w2, b2), (g_w1, g_b1, g_w2, g_b2) = self.tensors(flat).values(), self.tensors(gradient).values()
        # Wider layers take smaller steps, or they would diverge.
        rate = _LEARNING_RATES[optimizer] * min(1.0, 128 / self.hidden)
        order = rng.permutation(len(data.labels))
        steps = 1 if full_batch else max(1, len(order) // _BATCH)
        for step in range(1, steps + 1):
            batch = order[step - 1 :: steps]
            inputs = data.features[batch]
            hidden = np.maximum(inputs @ w1 + b1, 0)
            logits = hidden @ w2 + b2
            error = np.exp(logits - logits.max(axis=1, keepdims=True))
            error /= error.sum(axis=1, keepdims=True)
            error[np.arange(len(batch)), data.labels[batch]] -= 1
            error /= len(batch)
            back = (error @ w2.T) * (hidden > 0)
            g_w1[:], g_b1[:], g_w2[:], g_b2[:] = inputs.T @ back, back.sum(axis=0), hidden.T @ error, error.sum(axis=0)
            if optimizer == "adam":
                first = 0.9 * first + 0.1 * gradient
                second = 0.999 * second + 0.001 * gradient**2
                flat -= rate / (1 - 0.9**step) * first / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
            else:
                first = 0.9 * first + gradient if optimizer == "momentum" else gradient
                flat -= rate * first
        return flat


def generate(
    features: int, clients: int, examples: int, dirichlet: float, rng: np.random.Generator
) -> tuple[list[Examples], Examples]:
    """Each client's examples, and a test set. Clients differ in size, and in classes as `dirichlet` is small."""
    centres = rng.standard_normal((CLASSES, _CLUSTERS_PER_CLASS, features)) * _SEPARATION / np.sqrt(features)

    def draw(count: int, shares: Array) -> Examples:
        labels = rng.choice(CLASSES, count, p=shares)
        points = centres[labels, rng.integers(_CLUSTERS_PER_CLASS, size=count)] + rng.standard_normal((count, features))
        return Examples(points.astype(np.float32), labels)

    sizes = examples * 2 ** rng.uniform(-1, 1, clients)
    shards = [draw(int(size), rng.dirichlet(np.full(CLASSES, dirichlet))) for size in sizes]
    return shards, draw(1000, np.full(CLASSES, 1 / CLASSES))
