"""Measures Gaffke's bound, abstention, sets against MAPIE's, and the labels that a plan saves.

python benchmarks/decisions.py --data DATA

DATA holds california_housing.csv.gz, mnist.npz and cifar10_train_{0,1,2}.npz. It needs `mapie`, and
downloads ResNet-18. Each model is fitted once, and its other rows then stand for all new data.
"""

import argparse
import bisect
import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import keras_hub
import numpy as np
import pandas as pd
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from scipy import stats
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neural_network import MLPClassifier

import keras_pacbayes as kpb
from keras_pacbayes.bounds import gaffke, sampling

RANDOM = np.random.default_rng(0)
DECLARED: dict[str, Any] = {"held_out": True, "duplicates": "natural"}


class Scored(NamedTuple):
    """A model's outputs, which serve as the inputs of `itself`."""

    scores: np.ndarray
    y: np.ndarray

    def sample(self, rows: int) -> "Scored":
        chosen = RANDOM.integers(len(self.y), size=rows)
        return Scored(self.scores[chosen], self.y[chosen])

    @property
    def is_wrong(self) -> np.ndarray:
        return self.scores.argmax(axis=1) != self.y


class Given(ClassifierMixin, BaseEstimator):
    """`itself`, in the form that MAPIE takes."""

    def fit(self, x: np.ndarray, y: np.ndarray) -> "Given":
        self.classes_, self.n_features_in_ = np.arange(x.shape[1]), x.shape[1]
        return self

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        return x

    def predict(self, x: np.ndarray) -> np.ndarray:
        return x.argmax(axis=1)


def itself(rows: np.ndarray) -> np.ndarray:
    return rows


def housing(data: Path) -> Scored:
    table = pd.read_csv(data / "california_housing.csv.gz").sample(frac=1, random_state=0)
    y, x = table.pop("median_house_value").to_numpy(), pd.get_dummies(table)
    model = HistGradientBoostingRegressor(random_state=0).fit(x[:10_000], y[:10_000])
    return Scored(model.predict(x[10_000:])[:, None], y[10_000:])


def mnist(data: Path, rows: int, seed: int = 0) -> Scored:
    with np.load(data / "mnist.npz") as file:
        x, y = file["x_train"].reshape(-1, 784).astype("float32") / 255, file["y_train"]
    model = MLPClassifier(max_iter=30, batch_size=64, random_state=seed).fit(x[:rows], y[:rows])
    return Scored(model.predict_proba(x[20_000:]), y[20_000:])


def cifar(data: Path) -> Scored:
    parts = [np.load(data / f"cifar10_train_{number}.npz") for number in range(2)]
    x, y = (np.concatenate([part[name] for part in parts]) for name in "xy")
    images = keras.Input((32, 32, 3))
    scaled = keras.layers.Normalization(mean=[124, 116, 104], variance=[58**2] * 3)(images)
    backbone = keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")
    pooled = keras.layers.GlobalAveragePooling2D()(backbone(keras.layers.Resizing(64, 64)(scaled)))
    features = keras.Model(images, pooled).predict(x, batch_size=250, verbose=0)
    model = LogisticRegression(C=0.1, max_iter=300).fit(features[:5000], y[:5000].ravel())
    return Scored(model.predict_proba(features[5000:]), y[5000:].ravel())


def regression(world: Scored) -> None:
    loss, largest = kpb.losses.SquaredError(0, 500_001), 500_001
    print(f"Housing: true RMSE {np.sqrt(np.mean((world.scores[:, 0] - world.y) ** 2)):,.0f}")
    for rows, trials in ((1000, 50), (8000, 20), (10**6, 1)):
        bounds, start = [], time.perf_counter()
        for _ in range(trials):
            c = kpb.holdout_bound(itself, *world.sample(rows), loss=loss, **DECLARED)
            by_kl = sampling.chernoff_kl(c.empirical_risk / largest**2, rows, 0.05) * largest**2
            bounds.append(np.sqrt([c.bound, by_kl]))
        ours, before = np.mean(bounds, axis=0)
        seconds = (time.perf_counter() - start) / trials
        print(f"  {rows:,} rows: {ours:,.0f}, by Chernoff {before:,.0f}, {seconds:.2f} s a call")
    losses, start = RANDOM.beta(0.5, 50, 10**6), time.perf_counter()
    gaffke.upper_bound(gaffke.Units.counted_in(gaffke.histogram_of(losses)), 0.05)
    print(f"  The bound alone, on a million distinct losses: {time.perf_counter() - start:.2f} s")


def abstention(world: Scored, target: float = 0.02) -> None:
    net = keras.Sequential([keras.Input((10,)), keras.layers.Identity()])
    print(f"Abstention for {target:.0%}, at an error of {world.is_wrong.mean():.1%}")
    for rows in (500, 2000):
        found = []
        for _ in range(100):
            kept = np.zeros(len(world.y), bool)
            with contextlib.suppress(kpb.CertificationError):
                rule = kpb.SelectiveClassifier.for_error(
                    net, *world.sample(rows), error=target, from_logits=False, **DECLARED
                )
                kept = 1 - world.scores.max(axis=1) <= rule.threshold
            found.append([kept.mean(), world.is_wrong[kept].sum() > target * kept.sum()])
        accepted, false = np.mean(found, axis=0)
        print(f"  {rows:,} rows: accepts {accepted:.0%}, false in {false:.0%}")


def sets(name: str, world: Scored, coverage: float) -> None:
    is_number, found = world.scores.shape[1] == 1, []
    for _ in range(400):
        x, y = world.sample(1000)
        ours = kpb.prediction_sets(itself, x, y, coverage=coverage, **DECLARED).predict(
            world.scores
        )
        if is_number:
            mapie = SplitConformalRegressor(LinearRegression().fit(x, x[:, 0]), coverage)
            theirs = mapie.conformalize(x, y).predict_interval(world.scores)[1][..., 0]
            covered = [(a[:, 0] <= world.y) & (world.y <= a[:, 1]) for a in (ours, theirs)]
            sizes = [np.diff(each).mean() for each in (ours, theirs)]
        else:
            mapie = SplitConformalClassifier(Given().fit(x, y), coverage)
            theirs = mapie.conformalize(x, y).predict_set(world.scores)[1][..., 0]
            covered = [each[range(len(each)), world.y] for each in (ours, theirs)]
            sizes = [each.sum(axis=1).mean() for each in (ours, theirs)]
        shares = np.mean(covered, axis=1)
        found.append([shares, shares < coverage, sizes])
    for who, (share, short, size) in zip(("ours", "MAPIE"), np.mean(found, axis=0).T, strict=True):
        print(f"{name}, {who}: covers {share:.1%}, short in {short:.0%}, size {size:,.2f}")


def labels_for(bound: Any, at_random: Callable[[int], float]) -> int:
    """How many random labels give the same mean bound."""
    return bisect.bisect_left(range(10**6), True, 10, key=lambda rows: at_random(rows) <= bound)


def plans(name: str, world: Scored) -> None:
    risk, levels = world.is_wrong.mean(), (np.arange(200) + 0.5) / 200

    def at_random(rows: int) -> float:
        errors = stats.binom.ppf(levels, rows, risk)
        return float(stats.beta.isf(0.05, errors + 1, np.maximum(rows - errors, 1e-9)).mean())

    guesses = {
        "own confidence": lambda pool: None,
        "a good judge": lambda pool: RANDOM.random(10_000) < np.where(pool.is_wrong, 0.95, 0.01),
        "useless confidence": lambda pool: 1 - world.sample(10_000).scores.max(axis=1).clip(0, 1),
        "a useless judge": lambda pool: RANDOM.random(10_000) < 0.3,
    }
    print(f"{name}, at an error of {risk:.1%}")
    for kind, guess in guesses.items():
        for budget in (300, 1000):
            found = []
            for pool in (world.sample(10_000) for _ in range(100)):
                plan = kpb.plan_labels(itself, pool.scores, budget, guess=guess(pool), **DECLARED)
                c = plan.certify(pool.y[plan.rows])
                assert isinstance(c, kpb.Certificate)
                found.append([c.bound - c.empirical_risk, c.bound < risk])
            # The estimate has no bias, so the mean margin gives the mean bound with less noise.
            margin, false = np.mean(found, axis=0)
            worth = labels_for(risk + margin, at_random) / budget
            print(f"  {kind}, {budget:,} labels: {worth:.2f} times, false in {false:.0%}")


def comparison(new: Scored, old: Scored) -> None:
    world, bounds = Scored(np.hstack([new.scores, old.scores]), new.y), []
    for pool in (world.sample(30_000) for _ in range(30)):
        plan = kpb.plan_labels(
            lambda x: x[:, :10], pool.scores, 300, baseline=lambda x: x[:, 10:], **DECLARED
        )
        bounds.append(plan.certify(pool.y[plan.rows]).bound)
    values, counts = np.unique((1.0 + new.is_wrong - old.is_wrong) / 2, return_counts=True)

    def at_random(rows: int) -> float:
        units = gaffke.Units(values, np.ones(3), rows * counts / counts.sum())
        return 2 * gaffke.upper_bound(units, 0.05) - 1

    increase = new.is_wrong.mean() - old.is_wrong.mean()
    differ = np.mean(new.scores.argmax(axis=1) != old.scores.argmax(axis=1))
    print(
        f"Two models that differ on {differ:.1%}, and in error by {increase:.2%}: "
        f"{np.mean(bounds):.2%} from 300 labels, "
        f"{at_random(300):.2%} at random, {labels_for(np.mean(bounds), at_random) / 300:.1f} times"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    folder = parser.parse_args().data
    homes, digits, images = housing(folder), mnist(folder, 7000), cifar(folder)
    regression(homes)
    abstention(digits)
    sets("Housing at 90%", homes, 0.9)
    sets("MNIST at 98%", digits, 0.98)
    sets("CIFAR-10 at 90%", images, 0.9)
    plans("MNIST", digits)
    plans("CIFAR-10", images)
    comparison(mnist(folder, 10_000, 1), digits)
