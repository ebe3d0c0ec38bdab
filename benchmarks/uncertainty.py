"""Compares the ELBO of `kpb.layers` with that of `tfp.layers`, and with a deep ensemble of five.

python benchmarks/uncertainty.py --data DATA

DATA holds california_housing.csv.gz and mnist.npz. All have one hidden layer, "adam" and the same
epochs. The same code scores each from its networks' outputs. Figures are means over the seeds.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras
from scipy import special, stats

import keras_pacbayes as kpb

DRAWS, MEMBERS = 64, 5


class Task(NamedTuple):
    """`far` are test inputs that were moved away from the data."""

    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    far: np.ndarray
    likelihood: str
    units: tuple[int, int]
    epochs: int
    batch_size: int

    def fit(self, model: Any, loss: Any) -> None:
        model.compile("adam", loss)
        model.fit(self.x, self.y, self.batch_size, self.epochs, verbose=0)

    def negative_log_likelihood(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        y = tf.reshape(y, [-1])
        if self.likelihood == "categorical":
            return -tfp.distributions.Categorical(outputs).log_prob(tf.cast(y, "int32"))
        scale = tf.nn.softplus(outputs[:, 1]) + 1e-6
        return -tfp.distributions.Normal(outputs[:, 0], scale).log_prob(y)

    @property
    def queries(self) -> np.ndarray:
        return np.concatenate([self.x_test, self.far])


def housing(folder: Path, rows: int = 12_000) -> Task:
    """Inputs and targets are standardised, and far rows get noise of three standard deviations."""
    table = pd.read_csv(folder / "california_housing.csv.gz").dropna()
    values = table.sample(frac=1, random_state=0).drop(columns="ocean_proximity").to_numpy()
    values = ((values - values[:rows].mean(0)) / values[:rows].std(0)).astype("float32")
    x, y = values[:, :-1], values[:, -1]
    far = x[-1000:] + np.random.default_rng(0).normal(0, 3, (1000, 8)).astype("float32")
    return Task(x[:rows], y[:rows], x[rows:], y[rows:], far, "normal", (64, 2), 30, 64)


def mnist(folder: Path) -> Task:
    """Far rows are digits that are turned on their side."""
    file = np.load(folder / "mnist.npz")
    images = (file["x_train"], file["x_test"], np.rot90(file["x_test"][:1000], axes=(1, 2)))
    x, x_test, far = (each.reshape(-1, 784) / np.float32(255) for each in images)
    return Task(x, file["y_train"], x_test, file["y_test"], far, "categorical", (128, 10), 10, 128)


def ours(task: Task, seed: int) -> np.ndarray:
    keras.utils.set_random_seed(seed)
    hidden, last = kpb.layers.Dense(task.units[0], "relu"), kpb.layers.Dense(task.units[1])
    model = keras.Sequential([keras.Input(task.x.shape[1:]), hidden, last])
    task.fit(model, kpb.PacBayesLoss(model, len(task.y), "elbo", likelihood=task.likelihood))
    return kpb.sample_predictions(model, task.queries, DRAWS, seed=seed, batch_size=4096)


def flipout(task: Task, seed: int) -> np.ndarray:
    def scaled_kl(posterior: Any, prior: Any, _: Any) -> tf.Tensor:
        return tfp.distributions.kl_divergence(posterior, prior) / len(task.y)

    tf_keras.utils.set_random_seed(seed)
    layers = [
        tfp.layers.DenseFlipout(units, activation, kernel_divergence_fn=scaled_kl)
        for units, activation in zip(task.units, ("relu", None), strict=True)
    ]
    model = tf_keras.Sequential([tf_keras.Input(task.x.shape[1:]), *layers])
    task.fit(model, task.negative_log_likelihood)
    return np.stack([model(task.queries) for _ in range(DRAWS)])


def ensemble(task: Task, seed: int) -> np.ndarray:
    keras.utils.set_random_seed(seed)
    outputs = []
    for _ in range(MEMBERS):
        hidden, last = keras.layers.Dense(task.units[0], "relu"), keras.layers.Dense(task.units[1])
        model = keras.Sequential([keras.Input(task.x.shape[1:]), hidden, last])
        task.fit(model, task.negative_log_likelihood)
        outputs.append(model(task.queries))
    return np.stack(outputs)


def regression_scores(outputs: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Calibration is the mean gap between the level of a central interval and its coverage."""
    means, scales = outputs[:, : len(y), 0], np.logaddexp(0, outputs[:, : len(y), 1]) + 1e-6
    each, levels = stats.norm(means, scales), np.arange(1, 10) / 10
    least_level = np.abs(2 * each.cdf(y).mean(axis=0) - 1)
    coverage = np.mean(least_level[:, None] <= levels, axis=0)
    epistemic = outputs[..., 0].var(axis=0)
    return {
        "log likelihood": np.mean(special.logsumexp(each.logpdf(y), 0, 1 / len(outputs))),
        "RMSE": np.sqrt(np.mean(np.square(means.mean(axis=0) - y))),
        "calibration": np.abs(coverage - levels).mean(),
        "90% coverage": coverage[-1],
        "epistemic": float(np.median(epistemic[: len(y)])),
        "epistemic, far": float(np.median(epistemic[len(y) :])),
    }


def class_scores(outputs: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Calibration is the expected gap between confidence and accuracy, in 15 bins."""
    each = special.softmax(outputs.astype(np.float64), axis=-1)
    information = stats.entropy(each.mean(axis=0), axis=-1) - stats.entropy(each, axis=-1).mean(0)
    mean = each.mean(axis=0)[: len(y)]
    confidence, is_right = mean.max(axis=-1), mean.argmax(axis=-1) == y
    gaps = np.bincount((confidence * 15).astype(int), confidence - is_right)
    return {
        "log likelihood": np.log(mean[np.arange(len(y)), y]).mean(),
        "error": 1 - is_right.mean(),
        "calibration": np.abs(gaps).sum() / len(y),
        "epistemic": information[: len(y)].mean(),
        "epistemic, far": information[len(y) :].mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for load, score in ((housing, regression_scores), (mnist, class_scores)):
        task, rows = load(options.data), {}
        for method in (ours, flipout, ensemble):
            scores = [score(method(task, seed), task.y_test) for seed in range(options.seeds)]
            rows[method.__name__] = pd.DataFrame(scores).mean()
        print(load.__name__, pd.DataFrame(rows).T.round(4).to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    main()
