import functools

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from support_numpy import noisy_signs

import keras_pacbayes as kpb
from keras_pacbayes.bounds import derived

X, Y = noisy_signs(300)
FRESH = noisy_signs(500, seed=1)[0]
transfer = functools.partial(kpb.transfer, held_out=True)


def above(cut):
    return lambda rows: rows[:, 0] > cut


@pytest.mark.slow
def test_coverage_where_every_disagreement_is_a_new_error(monkeypatch):
    """The triangle inequality is then tight, so only the two margins keep the bound true."""

    def failure_rate(trials):
        random, failures = np.random.default_rng(0), 0
        for _ in range(trials):
            x, fresh = random.random((5000, 1)), random.random((60, 1))
            certificate = kpb.holdout_bound(above(0.5), x, x[:, 0] > 0.5, delta=0.1)
            failures += transfer(certificate, above(0.5), above(0.8), fresh, 0.2).bound < 0.3
        return failures / trials

    assert failure_rate(100) <= 0.2
    monkeypatch.setattr(kpb.bounds.sampling, "clopper_pearson", lambda k, n, _: k / n)
    assert failure_rate(50) > 0.2


@pytest.mark.slow
def test_coverage_of_a_squared_error_whose_two_parts_point_the_same_way(monkeypatch):
    """The first model is 0.3 too high and the other 0.6, so the triangle inequality is tight."""
    loss = kpb.losses.SquaredError(0, 1)

    def too_high_by(shift):
        return lambda rows: 0.4 * rows + shift

    def failure_rate(trials):
        random, failures = np.random.default_rng(0), 0
        for _ in range(trials):
            x, fresh = random.random((2, 1000, 1))
            first = too_high_by(0.3)
            certificate = kpb.holdout_bound(first, x, 0.4 * x, loss=loss, delta=0.1)
            failures += transfer(certificate, first, too_high_by(0.6), fresh, 0.2).bound < 0.36
        return failures / trials

    assert failure_rate(20) <= 0.2
    monkeypatch.setattr(derived, "transferred", lambda first, distance, _: first + distance)
    assert failure_rate(5) > 0.2


def test_a_function_must_still_be_the_certified_one():
    estimator = LogisticRegression().fit(*noisy_signs(50, seed=2))
    certificate = kpb.holdout_bound(estimator.predict, X, Y, delta=0.02)
    with pytest.raises(kpb.CertificationError, match="refit a copy"):
        transfer(certificate, estimator.predict, estimator.predict_proba, FRESH)
    found = transfer(certificate, estimator.predict, above(0), FRESH)
    assert "the first function was still" in str(found).splitlines()[0]


def test_squared_errors_add_by_their_roots():
    """Errors of 0.2 and a further 0.1 in the same direction make one of 0.3."""
    assert derived.transferred(0.2**2, 0.1**2, 2) == pytest.approx(0.3**2)
