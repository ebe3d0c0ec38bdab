"""The certificates to compare with the published records, on all of MNIST at delta 0.035.

python benchmarks/records.py --data mnist.npz

Every run is kept in --out and printed. A second call goes on with those that are missing.
"""

import argparse
import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Faster convolutions on a CPU.
sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import keras
import numpy as np
from helpers.mnist_setup import BATCH_SIZE, cosine_adam, fcn, load_mnist
from keras import layers, ops

import keras_pacbayes as kpb

DELTA = 0.035
_IMAGE = (28, 28, 1)

# The networks were picked by their bounds on these rows. This pays for any four-byte description.
_DESIGNS = 2**32

# Stage sizes double, so the last stage has half of the rows.
_STAGES = 6

Run = Callable[[np.ndarray, np.ndarray, int, float], tuple[keras.Model, kpb.Certificate]]


def distortion() -> list[keras.Layer]:
    """Acts in training only, and so never on a certified row."""
    blank = {"fill_mode": "constant"}
    return [
        layers.RandomRotation(10 / 360, **blank),
        layers.RandomZoom(0.1, 0.1, **blank),
        layers.RandomTranslation(0.08, 0.08, **blank),
    ]


def cnn() -> keras.Model:
    def block(filters: int, size: int, pooled: bool) -> list[keras.Layer]:
        convolution = layers.Conv2D(filters, size, padding="same", use_bias=False)
        pooling = [layers.MaxPooling2D()] if pooled else []
        return [convolution, *pooling, layers.BatchNormalization(momentum=0.9), layers.ReLU()]

    body = [*block(24, 5, True), *block(64, 3, True), *block(80, 3, False), *block(80, 3, True)]
    head = [layers.Flatten(), layers.Dropout(0.3), layers.Dense(10)]
    return keras.Sequential([keras.Input(_IMAGE), *distortion(), *body, *head])


class Deskew(keras.Layer):
    """Centres each digit and shears it upright, by its own moments. It has no weights."""

    def call(self, images: Any) -> Any:
        ink = images[..., 0] + 1e-6
        ink = ink / ops.sum(ink, axis=(1, 2), keepdims=True)
        middle = (_IMAGE[0] - 1) / 2
        positions = ops.arange(_IMAGE[0], dtype="float32")
        rows, columns = positions[:, None], positions[None, :]

        def mean(values: Any) -> Any:
            return ops.sum(ink * values, axis=(1, 2))

        row, column = mean(rows), mean(columns)
        slant = (mean(rows * columns) - row * column) / (mean(rows**2) - row**2 + 1e-3)
        zero, one = ops.zeros_like(slant), ops.ones_like(slant)
        across = [one, slant, column - middle - middle * slant]
        down = [zero, one, row - middle]
        return ops.image.affine_transform(images, ops.stack([*across, *down, zero, zero], axis=1))


def small_cnn(deskewed: bool) -> keras.Model:
    """1,480 weights. Without biases and with fixed normalisation, only their direction matters."""
    start = keras.initializers.VarianceScaling(0.04)
    return keras.Sequential(
        [
            keras.Input(_IMAGE),
            *([Deskew()] if deskewed else []),
            layers.AveragePooling2D(2),
            layers.Conv2D(8, 5, padding="same", use_bias=False, kernel_initializer=start),
            layers.ReLU(),
            layers.AveragePooling2D(3),
            layers.Flatten(),
            layers.LayerNormalization(center=False, scale=False),
            layers.Dense(10, use_bias=False, kernel_initializer=start),
            layers.Rescaling(2.0),
        ]
    )


def learnt(build: Callable[[], keras.Model], epochs: int) -> Run:
    def run(x: np.ndarray, y: np.ndarray, seed: int, effort: float) -> tuple:
        passes = max(round(effort * epochs), 1)
        return kpb.fit_and_certify(
            build(), x, y, "untrained", DELTA, epochs=passes, attempts=_DESIGNS, seed=seed
        )

    return run


def distorted_fcn() -> keras.Model:
    return keras.Sequential([keras.Input(_IMAGE), *distortion(), *fcn().layers])


def train(
    model: keras.Model, x: np.ndarray, y: np.ndarray, n: int, rate: float, epochs: float
) -> None:
    passes = max(round(epochs), 1)
    loss = kpb.PacBayesLoss(model, n, "kl", sampling="local", delta=DELTA, kl_weight=1)
    model.compile(cosine_adam(rate, len(x), passes), loss)
    model.fit(x, y, BATCH_SIZE, passes, verbose=2)


def one_fit(deskewed: bool = False, **options: Any) -> Run:
    def run(x: np.ndarray, y: np.ndarray, seed: int, effort: float) -> tuple:
        model = kpb.make_stochastic(
            small_cnn(deskewed),
            prior_source="untrained",
            prior_candidates=_DESIGNS,
            seed=seed,
            **options,
        )
        train(model, x, y, len(x), 0.005, 20 * effort)
        return model, kpb.certify(model, x, y, delta=DELTA, method="mixture")

    return run


def recursive(x: np.ndarray, y: np.ndarray, seed: int, effort: float) -> tuple:
    """The published setting: the FCN from a random prior, and each stage trained on its bound."""
    order = np.random.default_rng(seed).permutation(len(y))
    x, y = x[order], y[order]
    starts = [0, *(len(y) >> shift for shift in range(_STAGES - 1, -1, -1))]
    stages = [kpb.make_stochastic(fcn(), prior_source="untrained", scale_per_unit=False, seed=seed)]
    for start, end in itertools.pairwise(starts):
        if start:
            stages.append(kpb.next_stage(stages[-1], seed=seed + start))
        epochs = effort * min(20, 2.5 * len(y) / (end - start))
        train(stages[-1], x[start:end], y[start:end], len(y) - start, 1e-3, epochs)
    certificates: list[kpb.Certificate] = []
    for number, (model, start) in enumerate(zip(stages, starts, strict=False), 1):
        spent, previous = DELTA * number / _STAGES, certificates[-1] if certificates else None
        rows = x[start:], y[start:]
        certificates.append(kpb.certify(model, *rows, delta=spent, previous=previous, passes=4))
        print(f"Stage {number}: {certificates[-1].bound:.4f}, KL {model.kl():.0f}")
    return stages[-1], certificates[-1]


RUNS: dict[str, Run] = {
    "cnn": learnt(cnn, 50),
    "fcn": learnt(distorted_fcn, 30),
    "one-fit": one_fit(),
    "one-fit-subspace": one_fit(subspace=700),
    "one-fit-deskewed": one_fit(deskewed=True),
    "recursive": recursive,
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a .npz file; by default MNIST comes from tensorflow-datasets")
    add("--only", nargs="+", choices=RUNS, default=list(RUNS))
    add("--seeds", nargs="+", type=int, default=[0])
    add("--effort", type=float, default=1.0, help="multiplies the epochs")
    add("--out", type=Path, default=Path("runs/records"))
    options = parser.parse_args(argv)
    if options.data and not options.data.is_file():
        parser.error(f"--data: there is no file {options.data}")
    (x, y), (x_test, y_test) = load_mnist(options.data)
    lines = [f"{'Run':18}{'Seed':>5}{'Certificate':>13}{'Test error':>12}{'KL':>9}{'Minutes':>9}"]
    for seed in options.seeds:
        for name in options.only:
            path = options.out / f"{name}-seed{seed}-effort{options.effort:g}.json"
            measured = path.with_suffix(".measured.json")
            if not measured.exists():
                started = time.monotonic()
                keras.utils.set_random_seed(seed)
                model, certificate = RUNS[name](x, y, seed, options.effort)
                minutes = (time.monotonic() - started) / 60
                errors = kpb.sample_predictions(model, x_test, 16, seed=0).argmax(-1) != y_test
                certificate.save(path)
                measured.write_text(json.dumps([np.mean(errors), minutes]))
            certificate, (error, minutes) = (
                kpb.Certificate.load(path),
                json.loads(measured.read_text()),
            )
            figures = f"{certificate.bound:13.5f}{error:12.5f}{certificate.kl:9.1f}{minutes:9.1f}"
            lines.append(f"{name:18}{seed:5}{figures}")
            print("\n".join(lines))


if __name__ == "__main__":
    main()
