"""A Bayesian regression that shows the noise in the data apart from the model's own doubt.

python examples/bayesian_regression.py
"""

from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_pacbayes as kpb
from keras_pacbayes.callbacks import BoundMonitor


def sample(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A wave between -3 and 3, whose noise grows from left to right."""
    generator = np.random.default_rng(seed)
    x = generator.uniform(-3, 3, rows)
    y = np.sin(1.5 * x) + (0.2 + 0.05 * x) * generator.normal(size=rows)
    return x[:, None], y


def main(out: Path = Path("runs/bayesian_regression"), epochs: int = 150) -> float:
    keras.utils.set_random_seed(0)
    (x, y), (x_test, y_test) = sample(1000, seed=0), sample(2000, seed=1)

    # The two outputs are the mean and the scale of a normal distribution.
    model = keras.Sequential([keras.Input((1,)), kpb.layers.Dense(64, "relu"), kpb.layers.Dense(2)])
    model.compile("adam", kpb.PacBayesLoss(model, n=len(y), objective="elbo", likelihood="normal"))
    model.fit(x, y, epochs=epochs, callbacks=[BoundMonitor(out / "logs")], verbose=0)

    # An interval is the model's belief, so see how often it is right.
    low, high = kpb.predict_distribution(model, x_test, seed=0).interval(0.9)
    coverage = float(np.mean((low <= y_test) & (y_test <= high)))
    print(f"The 90% intervals hold {coverage:.1%} of {len(y_test):,} new targets.")

    # A certificate is proved, for the same model and the rows that trained it.
    certificate = kpb.certify(model, x, y, loss=kpb.losses.OutsideTolerance(0.6), verbose=False)
    print(str(certificate).splitlines()[0])

    grid = np.linspace(-5, 5, 400)
    found = kpb.predict_distribution(model, grid[:, None], draws=256, seed=0)
    doubt = 1.645 * np.sqrt(found.epistemic)  # Of a normal distribution, this holds 90%.
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(grid, *found.interval(0.9), alpha=0.25, label="90% of targets")
    axes.fill_between(
        grid, found.mean - doubt, found.mean + doubt, alpha=0.6, label="epistemic part"
    )
    axes.plot(x, y, "k.", markersize=2, label="training rows")
    axes.plot(grid, found.mean, "C3", label="mean")
    axes.set(xlabel="x", ylabel="y", xlim=(-5, 5), ylim=(-4, 4))
    axes.legend(loc="upper center", ncols=4)
    figure.savefig(out / "regression.png")
    print(f"Wrote {out / 'regression.png'}")
    return coverage


if __name__ == "__main__":
    main()
