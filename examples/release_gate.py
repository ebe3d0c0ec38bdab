"""From a CSV file to a gated report on the TFLite model that ships.

python examples/release_gate.py [FOLDER]

The table is made up: machine inspections with blanks, two text columns and a rare fault.
"""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from keras import layers, ops

import keras_pacbayes as kpb

NUMBERS, TEXTS, CLASSES = ["vibration", "heat"], ["maker", "site"], ["sound", "faulty"]

# Both are fixed before any result is seen. A rare class needs a low threshold.
THRESHOLD = 0.05
REQUIREMENTS = ["sensitivity[faulty]>=0.8", "specificity[faulty]>=0.8"]


def write_table(path: Path, rows: int = 12_000) -> None:
    random = np.random.default_rng(0)
    maker = random.choice(["north star", "ferro", "lumen"], rows)
    is_faulty = random.random(rows) < np.where(maker == "ferro", 0.1, 0.03)
    heat = random.normal(60 + 12 * is_faulty, 8)
    table = {
        "vibration": random.normal(3 + 2.5 * is_faulty, 1),
        "heat": np.where(random.random(rows) < 0.1, np.nan, heat),
        "maker": maker,
        "site": random.choice(["coast", "valley", "island"], rows, p=[0.6, 0.37, 0.03]),
        "label": np.take(CLASSES, is_faulty),
    }
    pd.DataFrame(table).to_csv(path, index=False)


def build_network() -> keras.Model:
    """It takes raw columns. Its lookups and its scaler are not adapted yet."""
    inputs = {name: keras.Input((1,), name=name) for name in NUMBERS}
    inputs |= {name: keras.Input((1,), dtype="string", name=name) for name in TEXTS}
    numbers = layers.Concatenate()([inputs[name] for name in NUMBERS])
    is_blank = ops.isnan(numbers)
    features = [layers.Normalization()(ops.where(is_blank, 0.0, numbers))]
    features.append(ops.cast(is_blank, "float32"))
    for name in TEXTS:
        lookup = layers.StringLookup(max_tokens=8, pad_to_max_tokens=True, output_mode="one_hot")
        features.append(lookup(inputs[name]))
    hidden = layers.Dense(16, "relu")(layers.Concatenate()(features))
    return keras.Model(inputs, layers.Dense(1, "sigmoid")(hidden))


def command(*arguments: object) -> int:
    """The same as `keras-pacbayes ...` in a shell."""
    program = [sys.executable, "-m", "keras_pacbayes"]
    return subprocess.run([*program, *map(str, arguments)], check=False).returncode


def main(folder: Path) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    write_table(folder / "inspections.csv")
    table = pd.read_csv(folder / "inspections.csv")
    x, y = table[NUMBERS + TEXTS], table["label"]

    keras.utils.set_random_seed(0)
    model, certificate = kpb.fit_and_certify(
        build_network(),
        x,
        y,
        "untrained",
        predictor="mean",
        prior_fraction=0.5,
        class_names=CLASSES,
        epochs=15,
        verbose=False,
    )
    network, shipped = kpb.export(model, certificate), folder / "model.tflite"
    # Keras exports only a model that has run.
    network({name: ops.convert_to_tensor(x[[name]].head().to_numpy()) for name in x})
    network.export(shipped, format="litert")

    # The same split again. The file is certified on the rows that did not train it.
    train, test = folder / "train.csv", folder / "test.csv"
    for path, (rows, labels) in zip((train, test), kpb.split(x, y, 0.5), strict=True):
        rows.assign(label=labels).to_csv(path, index=False)

    result = folder / "metrics.json"
    result.unlink(missing_ok=True)  # A failed gate would keep an earlier run's result.
    gate = [part for rule in REQUIREMENTS for part in ("--require", rule)]
    reading = ["--class-names", ",".join(CLASSES), "--threshold", THRESHOLD, "--trained-on", train]
    metrics = ["--metrics", "precision,auc", "--slice", "site"]
    if (status := command("certify", shipped, test, "-o", result, *reading, *metrics, *gate)) > 1:
        return status
    return command("report", result, shipped, test, "--title", "Fault detector")


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/release_gate")))
