"""Trains from a random prior with `compile("adam", PacBayesLoss(model, n))` and no other setting.

python benchmarks/defaults.py --data DATA

DATA holds mnist.npz, california_housing.csv.gz and glue/sst2. With --layers, each network is built
from `kpb.layers` and not converted. "distilbert" downloads its weights, and runs only if named.
"""

import argparse
import csv
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd
from keras import layers
from sklearn.datasets import load_digits

import keras_pacbayes as kpb

Wrap = Callable[[keras.Layer], keras.Layer]
"""Goes around each layer that has weights."""

Body = Callable[[Any, Wrap], Any]

SCALER_ROWS = 300


def nothing(x: Any, wrap: Wrap) -> Any:
    return layers.Flatten()(x)


def mlp(x: Any, wrap: Wrap) -> Any:
    return wrap(layers.Dense(128, "relu"))(layers.Flatten()(x))


def small_mlp(x: Any, wrap: Wrap) -> Any:
    return wrap(layers.Dense(32, "relu"))(x)


def cnn(x: Any, wrap: Wrap) -> Any:
    x = wrap(layers.Conv2D(8, 3, activation="relu"))(x)
    if x.shape[1] > 8:  # The small digits have no room for two poolings.
        x = layers.MaxPool2D()(x)
    x = wrap(layers.Conv2D(16, 3, activation="relu"))(x)
    return layers.Flatten()(layers.MaxPool2D()(x))


def lenet5(x: Any, wrap: Wrap) -> Any:
    x = layers.MaxPool2D()(wrap(layers.Conv2D(6, 5, padding="same", activation="relu"))(x))
    x = layers.MaxPool2D()(wrap(layers.Conv2D(16, 5, activation="relu"))(x))
    x = wrap(layers.Dense(120, "relu"))(layers.Flatten()(x))
    return wrap(layers.Dense(84, "relu"))(x)


def pooling(x: Any, wrap: Wrap) -> Any:
    return layers.GlobalAveragePooling1D()(wrap(layers.Embedding(2000, 16))(x))


def gru(x: Any, wrap: Wrap) -> Any:
    return wrap(layers.GRU(16))(wrap(layers.Embedding(2000, 16))(x))


def attention(x: Any, wrap: Wrap) -> Any:
    x = wrap(layers.Embedding(2000, 16))(x)
    x = wrap(layers.LayerNormalization())(x + wrap(layers.MultiHeadAttention(2, 8))(x, x))
    return layers.GlobalAveragePooling1D()(x)


class Run(NamedTuple):
    data: str
    rows: int
    body: Body
    epochs: int
    batch_size: int = 32


RUNS = {
    "digits-mlp": Run("digits", 1500, mlp, 30),
    "digits-cnn": Run("digits", 1500, cnn, 30),
    "mnist5k-mlp": Run("mnist", 5000, mlp, 10),
    "mnist5k-cnn": Run("mnist", 5000, cnn, 10),
    "mnist10k-mlp": Run("mnist", 10_000, mlp, 10),
    "mnist-lenet5": Run("mnist", 60_000, lenet5, 20),
    "housing": Run("housing", 6000, small_mlp, 20),
    "housing-prior-data": Run("housing, scaled by other rows", 6000, small_mlp, 20),
    "sst8k-pooling": Run("sst2", 8000, pooling, 10, 128),
    "sst35k-pooling": Run("sst2", 35_000, pooling, 10, 128),
    "sst35k-gru": Run("sst2", 35_000, gru, 10, 128),
    "sst35k-attention": Run("sst2", 35_000, attention, 10, 128),
    "distilbert": Run("texts", 1500, nothing, 3),
}

LINEAR = Run("digits", 1500, nothing, 30)


def load(run: Run, folder: Path) -> tuple[np.ndarray, ...]:
    """Training inputs and labels, then those for testing."""
    if run.data == "mnist":
        file = np.load(folder / "mnist.npz")
        x, x_test = (file[name][..., None] / np.float32(255) for name in ("x_train", "x_test"))
        return x[: run.rows], file["y_train"][: run.rows], x_test, file["y_test"]
    if run.data == "digits":
        digits = load_digits()
        order = np.random.default_rng(0).permutation(len(digits.target))
        x, y, test = digits.images[order, ..., None] / 16, digits.target[order], run.rows
    elif run.data.startswith("housing"):
        table = pd.read_csv(folder / "california_housing.csv.gz").dropna()
        table = table.sample(frac=1, random_state=0).drop(columns="ocean_proximity")
        y = (table.pop("median_house_value") > 200_000).to_numpy(int)
        x, test = table.to_numpy("float32"), 12_000
    else:
        x, y = phrases(folder, as_tokens=run.data == "sst2")
        test = 42_000 if run.data == "sst2" else len(y) - 1000
    return x[: run.rows], y[: run.rows], x[test:], y[test:]


def phrases(folder: Path, as_tokens: bool) -> tuple[np.ndarray, np.ndarray]:
    """SST-2's distinct phrases. The vocabulary comes from others, which are then left out."""
    table = pd.read_csv(folder / "glue/sst2/train.tsv.gz", sep="\t", quoting=csv.QUOTE_NONE)
    table = table.sample(frac=1, random_state=0).drop_duplicates("sentence")
    if not as_tokens:
        return table.sentence.to_numpy(object), table.label.to_numpy()
    tokenizer = layers.TextVectorization(2000, output_sequence_length=16)
    tokenizer.adapt(table.sentence.tolist()[-8000:])
    tokens = np.asarray(tokenizer(table.sentence.tolist()[:-8000]), "int32")
    distinct = np.sort(np.unique(tokens, axis=0, return_index=True)[1])
    return tokens[distinct], table.label.to_numpy()[distinct]


def build(
    run: Run, x: np.ndarray, y: np.ndarray, others: tuple[Any, Any], by_hand: bool, **family: Any
) -> keras.Model:
    """`others` are rows that are neither certified nor tested on."""
    if run.data == "texts":
        import keras_hub

        preset = "hf://distilbert/distilbert-base-uncased"
        task = keras_hub.models.TextClassifier.from_preset(preset, num_classes=2)
        task.preprocessor.sequence_length = 24
        return kpb.add_lora(task, prior_source="pretrained")
    wrap: Wrap = kpb.layers.Stochastic if by_hand else lambda layer: layer
    is_declared = run.data.endswith("other rows")
    inputs = hidden = keras.Input(x.shape[1:], dtype="int32" if run.data == "sst2" else "float32")
    if run.data.startswith("housing"):
        scaler = layers.Normalization()
        scaler.adapt(others[0] if is_declared else x)
        hidden = scaler(inputs)
    net = keras.Model(inputs, wrap(layers.Dense(int(y.max()) + 1))(run.body(hidden, wrap)))
    if is_declared:
        return kpb.make_stochastic(net, prior_data=others)
    return net if by_hand else kpb.make_stochastic(net, prior_source="untrained", **family)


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
    run: Run, data: tuple[np.ndarray, ...], seed: int, by_hand: bool, family: dict[str, Any] | None
) -> list[float]:
    """The certificate, the test errors of `predict` and of drawn weights, and the KL."""
    x, y, x_test, y_test = data
    others = (x_test[:SCALER_ROWS], y_test[:SCALER_ROWS])
    if run.data.startswith("housing"):
        x_test, y_test = x_test[SCALER_ROWS:], y_test[SCALER_ROWS:]
    keras.utils.set_random_seed(seed)
    model = build(run, x, y, others, by_hand, **family or {})
    if family is None:
        model.compile("adam", kpb.PacBayesLoss(model, n=len(y)))
    else:  # Families are compared on the exact objective, at one rate.
        model.compile(keras.optimizers.Adam(), kpb.PacBayesLoss(model, n=len(y), kl_weight=1))
    model.fit(x, y, epochs=run.epochs, batch_size=run.batch_size, verbose=0)
    predictor = "gibbs" if family is None and run.data != "texts" else "draw"
    certificate = kpb.certify(model, x, y, predictor=predictor, verbose=False)
    draws = 1 if run.data == "texts" else 100_000 // len(y_test)
    return [
        certificate.bound,
        float(np.mean(model.predict(x_test, 512, verbose=0).argmax(-1) != y_test)),
        float(np.mean(kpb.sample_predictions(model, x_test, draws, seed=0).argmax(-1) != y_test)),
        certificate.kl or certificate.terms["log_ratio"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS)[:-1])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--layers", action="store_true", help="build from kpb.layers")
    parser.add_argument("--families", action="store_true", help="compare them on one draw")
    options = parser.parse_args()
    cases: list[Any] = [(name, RUNS[name], None) for name in options.runs]
    if options.families:
        cases = [(name, LINEAR, family) for name, family in families().items()]
    for name, run, family in cases:
        data, start = load(run, options.data), time.perf_counter()
        seeds = range(options.seeds)
        results = np.array([measure(run, data, seed, options.layers, family) for seed in seeds])
        (bound, error, gibbs, kl), worst = results.mean(axis=0), results.max(axis=0)
        seconds = (time.perf_counter() - start) / options.seeds
        print(
            f"{name}: certificate {bound:.4f} (worst {worst[0]:.4f}), test error {error:.4f} "
            f"(worst {worst[1]:.4f}), Gibbs {gibbs:.4f}, KL {kl:,.0f}, {seconds:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
