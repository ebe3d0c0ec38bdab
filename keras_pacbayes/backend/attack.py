"""Gradients in a network's inputs, and the attack that follows them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from keras_pacbayes import _checks as checks
from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import backend
from keras_pacbayes.losses.model_loss import ModelLoss
from keras_pacbayes.losses.resolving import DecisionRule


@dataclass(frozen=True)
class PGD:
    """An attack that lowers the odds of the true class within a ball around each input.

    Pass it to `certify(attack=...)` or to `diagnostics.adversarial_examples`.

    Args:
        epsilon: the ball's radius, in the units of the model's inputs.
        steps: the number of gradient steps.
        step_size: their length. The default is 2.5 * epsilon / steps.
        norm: "inf" or "l2".
        clip: the lowest and highest value that an input may take.
        random_start: begin at a random point of the ball.

    Example:

    >>> print(PGD(0.1, steps=20, clip=(0, 1)))
    PGD with 20 steps of 0.0125 within 0.1 (inf norm), from a random start, clipped to [0, 1]
    """

    epsilon: float
    steps: int = 10
    step_size: float | None = None
    norm: str = "inf"
    clip: tuple[float, float] | None = None
    random_start: bool = True

    def __post_init__(self) -> None:
        checks.positive("epsilon", self.epsilon)
        checks.integer("steps", self.steps)
        checks.positive("step_size", self._step)
        checks.choice("norm", self.norm, ("inf", "l2"))
        if self.clip is not None:
            checks.interval("clip", self.clip)

    def __str__(self) -> str:
        start = ", from a random start" if self.random_start else ""
        clipped = "" if self.clip is None else ", clipped to [{:g}, {:g}]".format(*self.clip)
        return (
            f"PGD with {self.steps} steps of {self._step:g} within {self.epsilon:g} "
            f"({self.norm} norm){start}{clipped}"
        )

    @property
    def _step(self) -> float:
        return 2.5 * self.epsilon / self.steps if self.step_size is None else self.step_size


class Threat:
    """An attack, and the error rate that it aims to raise."""

    def __init__(self, attack: PGD, loss: ModelLoss, purpose: str = "`attack`") -> None:
        self.attack, self.rule, self._loss = attack, DecisionRule.of(loss, purpose), loss

    def classes(self, y: Nest) -> np.ndarray:
        return self._loss.read_labels(y)[0]


def perturbed(
    attack: PGD,
    x: Nest,
    gradient: Callable[[np.ndarray], np.ndarray],
    noise: np.random.Generator,
) -> np.ndarray:
    """Attacks each row of `x` on its own, given the gradient of the rows' losses."""
    if not isinstance(x, np.ndarray) or x.dtype.kind != "f":
        raise ValueError(
            "An attack needs `x` to be one array of floats. Cast images to float32; token ids and "
            "several inputs cannot be attacked."
        )
    if attack.clip is not None and (x.min() < attack.clip[0] or x.max() > attack.clip[1]):
        raise ValueError(
            f"`x` runs from {x.min():g} to {x.max():g}, outside the attack's `clip={attack.clip}`. "
            "Give `clip` and `epsilon` in the units of the model's inputs."
        )

    def projected(change: np.ndarray) -> np.ndarray:
        if attack.norm == "inf":
            change = np.clip(change, -attack.epsilon, attack.epsilon)
        else:
            change = change * np.minimum(1, attack.epsilon / _lengths(change))
        moved = x + change if attack.clip is None else np.clip(x + change, *attack.clip)
        return moved.astype(np.float32)

    change: Tensor = np.zeros(x.shape)
    if attack.random_start and attack.norm == "inf":
        change = noise.uniform(-attack.epsilon, attack.epsilon, x.shape)
    elif attack.random_start:
        change = noise.normal(size=x.shape)
        radii = noise.random(_lengths(change).shape) ** (1 / math.prod(x.shape[1:]))
        change *= attack.epsilon * radii / _lengths(change)
    moved = projected(change)
    for _ in range(attack.steps):
        slope = np.nan_to_num(gradient(moved))
        direction = np.sign(slope) if attack.norm == "inf" else slope / _lengths(slope)
        moved = projected(moved - x + attack._step * direction)
    return moved


def check_attack(attack: Any) -> PGD | None:
    if attack is not None and type(attack) is not PGD:
        raise ValueError(f"`attack` must be a `kpb.PGD`. Received: attack={attack!r}")
    return attack


def squared_gradient_norms(
    row_losses: Callable[[Tensor], Tensor], x: Nest, axes: int = 1
) -> Tensor:
    """For each row, which the first `axes` axes of `x` number. No row may affect another's loss."""
    if not ops.is_tensor(x) or "float" not in str(x.dtype):
        raise ValueError("A gradient in the input needs `x` to be one array of floats.")
    gradient = backend.gradient(lambda moved: ops.sum(row_losses(moved)), x)
    squares = ops.square(ops.cast(gradient, "float32"))
    return ops.reshape(ops.sum(squares, axis=tuple(range(axes, len(x.shape))) or ()), (-1,))


def _lengths(vectors: np.ndarray) -> np.ndarray:
    squares = np.square(vectors, dtype=np.float64).sum(tuple(range(1, vectors.ndim)), keepdims=True)
    return np.maximum(np.sqrt(squares), 1e-300)
