"""`transfer` between Keras models."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats
from support import certify, linear, mlp
from support_numpy import noisy_signs
from test_transfer import FRESH, X, Y, above, transfer

import keras_pacbayes as kpb


def upper(errors, count, delta):
    return stats.binomtest(int(errors), count, alternative="less").proportion_ci(1 - delta).high


def line(weight, bias=0.0):
    network = mlp(classes=1, features=1)
    network.set_weights([np.full((1, 1), weight), np.full(1, bias)])
    return network


@pytest.mark.backend
def test_the_bound_is_the_first_plus_that_on_disagreement(tmp_path):
    first, other = line(1.0), line(1.0, -0.2)
    certificate = kpb.holdout_bound(first, X, Y, delta=0.03)
    found = transfer(certificate, first, other, FRESH, attempts=2)
    differ = np.sum((FRESH > 0) != (FRESH > 0.2))
    assert found.bound == pytest.approx(certificate.bound + upper(differ, 500, 0.01))
    assert found.delta_spent == pytest.approx(
        {"previous": 0.03, "distance": 0.01, "other_attempts": 0.01}
    )
    found.save(tmp_path / "c.json")
    assert kpb.verify(kpb.Certificate.load(tmp_path / "c.json"), other, FRESH)
    assert not kpb.verify(found, first)
    assert not kpb.verify(found, other, FRESH[1:])
    assert transfer(found, other, above(0.2), FRESH, delta=0.1).terms["distance"] == 0


@pytest.mark.backend
@pytest.mark.parametrize(("predictor", "chance"), [("gibbs", 0.159), ("vote", 0.068)])
def test_each_row_meets_new_draws_of_a_random_first_model(predictor, chance):
    model = linear([1.0], 1.0)
    votes = {"votes": 3} if predictor == "vote" else {}
    certificate = certify(model, X, Y, delta=0.02, predictor=predictor, **votes)
    found = transfer(certificate, model, above(0), noisy_signs(4000, seed=1)[0])
    assert found.terms["distance"] == pytest.approx(chance, abs=0.02)
    assert "drawn anew" not in str(found).splitlines()[0]


@pytest.mark.parametrize(
    ("kind", "power"), [(kpb.losses.AbsoluteError, 1), (kpb.losses.SquaredError, 2)]
)
def test_regression_by_the_triangle_inequality(kind, power):
    first, other, y = line(1.0), line(3.0), np.clip(X[:, 0] + 0.1, -2, 2)
    certificate = kpb.holdout_bound(first, X, y, loss=kind(-2, 2), delta=0.025)
    found = transfer(certificate, first, other, FRESH)
    distances = (np.abs(np.clip(3 * FRESH, -2, 2) - np.clip(FRESH, -2, 2)) / 4) ** power
    means = np.random.default_rng(0).dirichlet(np.ones(501), 20_000) @ np.append(distances, 1)
    added = 4 * np.quantile(means, 0.975) ** (1 / power)
    assert found.bound == pytest.approx((certificate.bound ** (1 / power) + added) ** power, 5e-3)
    assert kpb.verify(found, other, FRESH)
    assert kpb.export(other, found).predict(FRESH, verbose=0).max() == 2


def test_groups_and_names_carry_over():
    names = np.where(Y, "yes", "no")
    certificate = kpb.holdout_bound(line(1.0), X, names, groups=np.arange(300) // 3, delta=0.02)

    def other(rows):
        return np.where(rows[:, 0] > 0, "yes", "no")

    found = transfer(certificate, line(1.0), other, FRESH, groups=np.arange(500) // 5)
    assert (found.n, found.unit, found.class_names) == (100, "group", ["no", "yes"])
    assert found.bound == pytest.approx(certificate.bound + 1 - 0.03 ** (1 / 100))


@pytest.mark.parametrize(
    ("issued", "options", "message"),
    [
        ({"delta": 0.05}, {}, "`delta` is the total"),
        ({"loss": "brier"}, {}, "Only the error rate"),
        ({"attack": kpb.PGD(0.1, steps=1)}, {}, "attack"),
        ({"groups": np.arange(300)}, {}, "Pass `groups`"),
        ({}, {"certified_net": lambda: line(2.0)}, "not the one that was certified"),
        ({}, {"other_net": lambda: linear([1.0], 0.1)}, "one fixed model"),
        ({}, {"other_net": lambda: mlp(features=1)}, "same form"),
        ({}, {"trained_on": lambda: (FRESH[:20], None)}, "are in `trained_on`"),
        (
            {},
            {"unlabelled": lambda: tf.data.Dataset.from_tensor_slices(FRESH).shuffle(99).batch(9)},
            "order changes",
        ),
    ],
)
def test_refusals(issued, options, message):
    certificate = kpb.holdout_bound(line(1.0), X, Y, **{"delta": 0.02, **issued})
    arguments = {"certified_net": line(1.0), "other_net": above(0), "unlabelled": FRESH}
    with pytest.raises(ValueError, match=message):
        transfer(certificate, **arguments | {name: make() for name, make in options.items()})
