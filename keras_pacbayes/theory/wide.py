"""Theorem 3.2, on wide networks: its formula, and diagnostics of what it assumes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pacbayes._backend import backend
from keras_pacbayes._backend.tensors import to_tensors
from keras_pacbayes._support import validate
from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.bounds import paper
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.guarantees.reading import Reading, read_unlabelled
from keras_pacbayes.models.predictors import Fixed
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network.reference import run_with
from keras_pacbayes.theory.estimates import Estimate
from keras_pacbayes.weights.flat import flat_values, unflattened

_LARGEST_JACOBIAN = 2**28


@dataclass(frozen=True)
class NtkDiagnostics:
    """Of the empirical neural tangent kernel J J^T, with no division by the width.

    Attributes:
        smallest_eigenvalue: at the initial weights. The theorem needs it above 0.
        largest_eigenvalue: at the initial weights.
        drift: the kernel's change in training, relative to its size (Frobenius norms).
        linearisation_gap: the largest difference between the trained network's outputs and those
            of its linearisation at the initial weights.
    """

    smallest_eigenvalue: float
    largest_eigenvalue: float
    drift: float
    linearisation_gap: float


def wide_network_estimate(
    *,
    linearised_risk: float,
    n: int,
    width: int,
    kl_constant: float,
    lam: float,
    xi: float,
    delta: float = 0.05,
) -> Estimate:
    """The formula of Theorem 3.2. Its first argument and `kl_constant` cannot be known from data.

    Args:
        linearised_risk: the linearised network's risk on new data.
        n: the number of training examples.
        width: that of the hidden layers.
        kl_constant: the paper's C_KL.
        lam: lambda.
        xi: the localization, from 0 to below 1.
        delta: the failure probability inside the formula.

    Example:

    >>> settings = {"n": 60_000, "width": 1024, "kl_constant": 1e4, "lam": 6000, "xi": 0.01}
    >>> round(wide_network_estimate(linearised_risk=0.02, **settings).value, 4)
    0.0246
    """
    kl = validate.positive("kl_constant", kl_constant) / validate.integer("width", width)
    if validate.probability("xi", xi) == 1:
        raise ValueError("`xi` must be below 1. Received: xi=1")
    risk = validate.probability("linearised_risk", linearised_risk)
    n, lam = validate.integer("n", n), validate.positive("lam", lam)
    value = math.inf
    if lam < 2 * n:
        value = paper.wide_network_bound(
            risk, n, lam, xi, kl, validate.fraction("delta", delta, 0.05)
        )
    if math.isinf(value):
        raise ValueError("The theorem needs g(lam / n) lam / n < 1 - xi. Lower `lam` or `xi`.")
    return Estimate(
        value, "theorem 3.2", {"linearised_risk": risk, "kl": kl, "lambda": lam, "xi": xi}
    )


def ntk_diagnostics(
    model: keras.Model, initial_weights: Sequence[np.ndarray], x: Any
) -> NtkDiagnostics:
    """How far a trained network is from the linear regime that Theorem 3.2 assumes.

    Args:
        model: a plain Keras model, after training.
        initial_weights: what `model.get_weights()` gave before training.
        x: a few dozen inputs. The Jacobian has a row for each of their outputs.
    """
    if not isinstance(model, keras.Model) or isinstance(model, StochasticModel):
        raise ValueError("`model` must be a plain Keras model.")
    if [np.shape(w) for w in initial_weights] != [tuple(w.shape) for w in model.weights]:
        raise ValueError(
            "`initial_weights` must be what `model.get_weights()` gave before training."
        )
    rows, variables = (
        read_unlabelled(Fixed(model), Given(x), Reading(duplicates="natural")),
        model.trainable_weights,
    )
    inputs = to_tensors(rows.source.prepared().first_rows(rows.census.rows).x)
    by_id = dict(zip(map(id, model.weights), initial_weights, strict=True))
    start = np.concatenate([np.ravel(by_id[id(v)]) for v in variables]).astype(np.float32)
    end = flat_values(variables)

    def outputs(flat: Tensor) -> Tensor:
        leaves = keras.tree.flatten(run_with(model, unflattened(variables, flat), inputs).outputs)
        return ops.concatenate([ops.reshape(ops.cast(leaf, "float32"), (-1,)) for leaf in leaves])

    before, after = (np.asarray(outputs(ops.array(flat)), np.float64) for flat in (start, end))
    if len(before) * max(len(start), len(before)) > _LARGEST_JACOBIAN:
        raise ValueError(
            f"A Jacobian of {len(before):,} by {len(start):,} is too large. Pass fewer rows."
        )
    row = backend.compiled(
        lambda flat, index: backend.gradient(lambda at: ops.take(outputs(at), index), flat),
        model.variables,
    )
    first, last = (
        np.array([row(ops.array(flat), ops.array(i)) for i in range(len(before))], np.float64)
        for flat in (start, end)
    )
    kernel = first @ first.T
    eigenvalues = np.linalg.eigvalsh(kernel)
    return NtkDiagnostics(
        float(eigenvalues[0]),
        float(eigenvalues[-1]),
        float(np.linalg.norm(last @ last.T - kernel) / np.linalg.norm(kernel)),
        float(np.abs(after - before - first @ (end - start)).max()),
    )
