"""The coverage of metrics for a posterior."""

import numpy as np
import pytest
from scipy import stats
from support import linear, set_posterior_mean

import keras_pacbayes as kpb
from keras_pacbayes.bounds.held_out import CLOPPER_PEARSON
from keras_pacbayes.certificates.metrics import table


@pytest.mark.slow
@pytest.mark.parametrize("predictor", ["draw", "gibbs"])
def test_a_posterior_that_memorises_through_the_public_call(predictor, monkeypatch):
    """Labels are random and inputs symmetric, so any weights have a sensitivity of a half."""

    def failures(trials):
        count = 0
        for seed in range(trials):
            random = np.random.default_rng(seed)
            x, y = random.normal(size=(200, 100)).astype("float32"), random.integers(2, size=200)
            model, direction = linear(np.zeros(100), 1.0), x.T @ (2 * y - 1)
            set_posterior_mean(model.distributions[0], 12 * direction / np.linalg.norm(direction))
            found = kpb.certify_metrics(model, x, y, "sensitivity", predictor=predictor)
            count += found["sensitivity"].bound > 0.5
        return count

    assert failures(8) == 0
    for method in ("single-draw", "kl"):
        monkeypatch.setitem(table.RATE_THEOREMS, method, CLOPPER_PEARSON)
    assert failures(3) >= 2


def test_a_draw_for_each_row_keeps_a_random_predictors_rows_independent():
    """With one weight, a draw that rows shared would be right on all of them or on none."""
    model, x = linear([0.5], 1.0), np.linspace(1, 2, 2000)[:, None]
    found = kpb.certify_metrics(model, x, np.ones(2000, int))
    assert found.method == "clopper-pearson"
    assert found["error"].measured == pytest.approx(stats.norm.cdf(-0.5), abs=0.03)
