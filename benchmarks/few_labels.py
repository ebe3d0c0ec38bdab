"""Our certificates against holding data out, on DINOv2's features of CIFAR-10.

python benchmarks/few_labels.py --data DATA

DATA holds cifar10_train*.npz and cifar10_test*.npz. Each run is kept in --out, and a second call
goes on with those that are missing.
"""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import keras
import numpy as np
from helpers import runs
from helpers.image_data import load_arrays
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy import stats
from sklearn.linear_model import LogisticRegression

import keras_pacbayes as kpb

Rows = tuple[np.ndarray, np.ndarray]

DELTA = 0.05
_POOL = 16_000
_UNLABELLED = 3000
_OURS = ("fit_and_certify", "the same with unlabelled=")
_TRAINING_SHARES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8)

# Chosen on images outside the pool.
_INVERSE_PENALTY = 0.03


def load_features(folder: Path, out: Path) -> tuple[Rows, Rows]:
    """The pool is the distinct training images with the lowest digests, which is a random one."""
    import transfer

    extractor = transfer.feature_extractor("hf://facebook/dinov2-small", 98)
    images, y = load_arrays(folder, "cifar10_train")
    pool = np.unique([runs.digest(image) for image in images], return_index=True)[1][:_POOL]
    test_images, y_test = load_arrays(folder, "cifar10_test")
    x, x_test = (
        transfer.features(extractor, a, out / "features") for a in (images[pool], test_images)
    )
    return (x, y[pool]), (x_test, y_test)


def compare(rows: Rows, unlabelled: np.ndarray, test: Rows, seed: int) -> dict[str, list[float]]:
    """Each method's bound and test error."""
    x, y = rows
    keras.utils.set_random_seed(seed)
    head = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Dense(10)])
    model, certificate = kpb.fit_and_certify(
        head, x, y, "pretrained", DELTA, seed=seed, verbose=False
    )
    outputs = kpb.sample_predictions(model, test[0], 8, seed=0, batch_size=len(test[1]))
    found = {_OURS[0]: [certificate.bound, float(np.mean(outputs.argmax(-1) != test[1]))]}
    plain, certificate = kpb.fit_and_certify(
        head, x, y, "pretrained", DELTA, unlabelled=unlabelled, seed=seed, verbose=False
    )
    predicted = np.argmax(plain(test[0]), -1)
    found[_OURS[1]] = [certificate.bound, float(np.mean(predicted != test[1]))]
    for share in _TRAINING_SHARES:
        cut = round(share * len(y))
        rival = LogisticRegression(C=_INVERSE_PENALTY, max_iter=500).fit(x[:cut], y[:cut])
        errors = int(np.sum(rival.predict(x[cut:]) != y[cut:]))
        interval = stats.binomtest(errors, len(y) - cut, alternative="less").proportion_ci(
            1 - DELTA
        )
        found[f"hold-out, {share:.0%} to train"] = [interval.high, 1 - rival.score(*test)]
    return found


def summarise(results: dict[int, list[dict[str, list[float]]]], path: Path) -> None:
    """The hold-out method gets the split with its lowest mean bound, free of charge."""
    table = {}
    print(f"{'Labels':>7}  {'Method':26}{'Bound':>16}{'Test error':>16}")
    for labels, repeats in results.items():
        values = {name: np.array([each[name] for each in repeats]) for name in repeats[0]}
        best = min(values.keys() - {*_OURS}, key=lambda name: values[name][:, 0].mean())
        table[labels] = [values[name] for name in (*_OURS, best)]
        for name in (*_OURS, best):
            pairs = zip(values[name].mean(axis=0), values[name].std(axis=0), strict=True)
            print(f"{labels:7}  {name:26}", *(f"{m:7.2%} +-{100 * s:5.2f}" for m, s in pairs))
    figure, stacked = Figure(figsize=(9, 3.4), layout="constrained"), np.array([*table.values()])
    for column, axes in enumerate(figure.subplots(1, 2)):
        for row, name in enumerate([*_OURS, "hold-out at its best split"]):
            repeated = stacked[:, row, :, column]
            axes.errorbar([*table], repeated.mean(1), repeated.std(1), label=name, marker="o")
        axes.set(
            xscale="log", xlabel="Labels", title=("Bound", "Test error")[column], ylim=(0, None)
        )
        axes.set_xticks([*table], [f"{labels:,}" for labels in table])
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    axes.legend()
    figure.savefig(path, dpi=100)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True)
    add("--labels", nargs="+", type=int, default=[200, 500, 2000, 10_000])
    add("--seeds", nargs="+", type=int, default=list(range(10)))
    add("--out", type=Path, default=Path("runs/few_labels"))
    options = parser.parse_args(argv)
    (x, y), test = load_features(options.data, options.out)
    results: dict[int, list[dict[str, list[float]]]] = {labels: [] for labels in options.labels}
    for seed in options.seeds:
        for labels in options.labels:
            path = options.out / f"{labels}-seed{seed}.json"
            if not path.exists():
                order = np.random.default_rng(seed).permutation(len(y))
                chosen, unlabelled = order[:labels], x[order[labels:][-_UNLABELLED:]]
                found = compare((x[chosen], y[chosen]), unlabelled, test, seed)
                path.write_text(json.dumps(found))
            results[labels].append(json.loads(path.read_text()))
    summarise(results, options.out / "few_labels.png")


if __name__ == "__main__":
    runs.script(main)
