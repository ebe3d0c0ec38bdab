"""Trains from a random prior with `compile("adam", PacBayesLoss(model, n))` and no other setting.

python benchmarks/defaults.py --data DATA

DATA holds mnist.npz. Each figure is a mean over the seeds.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits

import keras_pacbayes as kpb


def mlp(size: int) -> list[keras.Layer]:
    return [layers.Flatten(), layers.Dense(128, "relu")]


def cnn(size: int) -> list[keras.Layer]:
    first = [layers.Conv2D(8, 3, activation="relu")]
    if size > 8:  # The small digits have no room for two poolings.
        first.append(layers.MaxPool2D())
    return [*first, layers.Conv2D(16, 3, activation="relu"), layers.MaxPool2D(), layers.Flatten()]


def lenet5(size: int) -> list[keras.Layer]:
    return [
        layers.Conv2D(6, 5, padding="same", activation="relu"),
        layers.MaxPool2D(),
        layers.Conv2D(16, 5, activation="relu"),
        layers.MaxPool2D(),
        layers.Flatten(),
        layers.Dense(120, "relu"),
        layers.Dense(84, "relu"),
    ]


class Run(NamedTuple):
    data: str
    rows: int
    body: Callable[[int], list[keras.Layer]]
    epochs: int


RUNS = {
    "digits-mlp": Run("digits", 1500, mlp, 30),
    "digits-cnn": Run("digits", 1500, cnn, 30),
    "mnist5k-mlp": Run("mnist", 5000, mlp, 10),
    "mnist5k-cnn": Run("mnist", 5000, cnn, 10),
    "mnist10k-mlp": Run("mnist", 10_000, mlp, 10),
    "mnist-lenet5": Run("mnist", 60_000, lenet5, 20),
}

LINEAR = Run("digits", 1500, lambda _: [layers.Flatten()], 30)


def load(run: Run, folder: Path) -> tuple[np.ndarray, ...]:
    """Training images and labels, then those for testing."""
    if run.data == "digits":
        digits = load_digits()
        order = np.random.default_rng(0).permutation(len(digits.target))
        x, y = digits.images[order, ..., None] / 16, digits.target[order]
        return x[: run.rows], y[: run.rows], x[run.rows :], y[run.rows :]
    file = np.load(folder / "mnist.npz")
    x, x_test = (file[name][..., None] / np.float32(255) for name in ("x_train", "x_test"))
    return x[: run.rows], file["y_train"][: run.rows], x_test, file["y_test"]


def families() -> dict[str, dict[str, Any]]:
    from tensorflow_probability import distributions as tfd

    mixture = tfd.MixtureSameFamily(tfd.Categorical(probs=[0.5, 0.5]), tfd.Normal(0.0, [0.2, 1.4]))
    return {
        "built-in": {},
        "Student prior": {"prior": tfd.StudentT(4.0, 0.0, 1.0)},
        "logistic prior": {"prior": tfd.Logistic(0.0, 1.0)},
        "mixture prior": {"prior": mixture},
        "Laplace": {"prior": tfd.Laplace(0.0, 1.0), "posterior": tfd.Laplace},
        "low rank": {"posterior": tfd.MultivariateNormalDiagPlusLowRankCovariance},
        "full covariance": {"posterior": tfd.MultivariateNormalTriL},
    }


def measure(
    run: Run, folder: Path, seed: int, predictor: str, family: dict[str, Any]
) -> list[float]:
    x, y, x_test, y_test = load(run, folder)
    keras.utils.set_random_seed(seed)
    net = keras.Sequential([keras.Input(x.shape[1:]), *run.body(x.shape[1]), layers.Dense(10)])
    model = kpb.make_stochastic(net, prior_source="untrained", **family)
    model.compile("adam", kpb.PacBayesLoss(model, n=len(y)))
    model.fit(x, y, epochs=run.epochs, verbose=0)
    certificate = kpb.certify(model, x, y, predictor=predictor, verbose=False)
    predicted = kpb.sample_predictions(model, x_test, 200_000 // len(y_test), seed=0).argmax(-1)
    return [
        certificate.bound,
        float(np.mean(predicted != y_test)),
        certificate.kl or certificate.terms["log_ratio"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--families", action="store_true", help="compare them on one draw")
    options = parser.parse_args()
    cases: list[Any] = [(name, RUNS[name], "gibbs", {}) for name in options.runs]
    if options.families:
        cases = [(name, LINEAR, "draw", family) for name, family in families().items()]
    for name, run, predictor, family in cases:
        start = time.perf_counter()
        results = [
            measure(run, options.data, seed, predictor, family) for seed in range(options.seeds)
        ]
        bound, error, kl = np.mean(results, axis=0)
        each = ", ".join(f"{result[0]:.3f}" for result in results)
        seconds = (time.perf_counter() - start) / options.seeds
        print(
            f"{name}: certificate {bound:.3f} ({each}), Gibbs test error {error:.3f}, "
            f"KL {kl:,.0f}, {seconds:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
