"""Small data sets and references that many tests use. Nothing here loads Keras."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy import optimize
from scipy.special import rel_entr

from keras_pacbayes.bounds import localized
from keras_pacbayes.bounds.classical import FORMULAS
from keras_pacbayes.bounds.pac_bayes import THEOREMS

ROOT = Path(__file__).parents[1]


def blobs(rows=200, seed=0, classes=3, features=4):
    generator = np.random.default_rng(seed)
    y = generator.integers(classes, size=rows)
    x = generator.normal(size=(rows, features)) + 3 * np.eye(classes, features)[y]
    return x.astype("float32"), y


def noisy_signs(rows, seed=0, noise=0.1):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(rows, 1)).astype("float32")
    return x, (x[:, 0] > 0) != (generator.random(rows) < noise)


def row_risks(x, y, wrong_sign):
    """The exact Gibbs loss of a one-weight classifier."""
    return np.where((x[:, 0] > 0) == y, wrong_sign, 1 - wrong_sign)


def inverse_kl(q, budget):
    return optimize.brentq(lambda p: rel_entr(q, p) + rel_entr(1 - q, 1 - p) - budget, q, 1 - 1e-12)


def run_python(code, *arguments, check=True, **environment):
    """Runs code in a fresh process, on the same back end unless told otherwise."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), **environment}
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=environment,
        check=False,
    )
    assert not (check and done.returncode), done.stderr[-3000:]
    return done


GIBBS_PROOFS = {name: each for name, each in THEOREMS["gibbs"].items() if name != "chernoff"}


def gibbs_bound(method, terms, log_partitions):
    """The formula alone, at the best point of the grid for a localized method."""
    if method in FORMULAS:
        return FORMULAS[method].bound(terms)
    return localized.best_on_grid(GIBBS_PROOFS[method].form, terms, log_partitions)[0]
