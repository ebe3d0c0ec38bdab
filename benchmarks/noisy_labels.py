"""Algorithm 1's estimate against the certificate, on MNIST with labels replaced at random."""

import argparse
from pathlib import Path

import keras
import numpy as np

import keras_pacbayes as kpb

# The share of random labels, the rows, the objective and the epochs.
RUNS = [
    (1.0, 2048, "algorithm1", 300),
    (1.0, 2048, "localized", 30),
    (0.2, 2048, "algorithm1", 300),
    (0.2, 60_000, "localized", 4),
]


def noisy(labels: np.ndarray, share: float, generator: np.random.Generator) -> np.ndarray:
    replaced = generator.random(len(labels)) < share
    return np.where(replaced, generator.integers(10, size=len(labels)), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="mnist.npz")
    mnist = dict(np.load(parser.parse_args().data))
    images, x_test = (mnist[f"x_{k}"].reshape(-1, 784) / np.float32(255) for k in ("train", "test"))
    print(
        "| Random labels | Rows | Objective | Algorithm 1 | Test error | Certificate | KL | ESS |"
    )
    for share, rows, objective, epochs in RUNS:
        keras.utils.set_random_seed(0)
        generator = np.random.default_rng(0)
        x, y = images[:rows], noisy(mnist["y_train"][:rows], share, generator)
        y_test = noisy(mnist["y_test"], share, generator)
        layers = [keras.Input((784,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
        model = kpb.make_stochastic(keras.Sequential(layers), prior_source="untrained")
        model.compile(keras.optimizers.Adam(1e-3), kpb.PacBayesLoss(model, rows, objective))
        model.fit(x, y, batch_size=128, epochs=epochs, verbose=0)
        estimate = kpb.estimate(model, x, y, method="algorithm1", delta=0.035)
        bound = kpb.certify(model, x, y, delta=0.035, verbose=False).bound
        error = np.mean(kpb.sample_predictions(model, x_test, 16, seed=0).argmax(-1) != y_test)
        print(
            f"| {share:.0%} | {rows:,} | {objective} | {estimate.value:.3f} | {error:.3f} | "
            f"{bound:.3f} | {model.kl():,.0f} | {estimate.terms['effective_sample_size']:.2f} |"
        )


if __name__ == "__main__":
    main()
