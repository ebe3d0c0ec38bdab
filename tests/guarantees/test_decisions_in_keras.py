"""Thresholds, sets and plans for Keras models."""

import keras
import numpy as np
import pytest
from support import mlp
from support_numpy import blobs

import keras_pacbayes as kpb

X, Y = blobs(1500)

pytestmark = pytest.mark.backend


def good():
    network = mlp()
    network.set_weights([np.eye(4, 3), np.zeros(3)])
    return network


def test_a_rule_is_tied_to_its_weights(tmp_path):
    network = good()
    rule = kpb.choose_threshold(network, X, Y, "precision[2]>=0.7", held_out=True)
    chances = np.asarray(keras.ops.softmax(network.predict(X, verbose=0)))
    assert rule.predict(X).tolist() == (chances[:, 2] > rule.threshold).tolist()
    rule.save(tmp_path / "rule.json")
    assert kpb.ThresholdRule.load(tmp_path / "rule.json", good()).threshold == rule.threshold
    network.set_weights([np.eye(4, 3), np.ones(3)])
    with pytest.raises(kpb.CertificationError, match="another digest"):
        kpb.ThresholdRule.load(tmp_path / "rule.json", network)
    with pytest.raises(kpb.CertificationError, match="has changed since"):
        rule.predict(X)


@pytest.mark.slow
def test_sets_find_the_rows_that_one_call_held_out():
    model, found = kpb.fit_and_certify(mlp(), X, Y, "untrained", predictor="mean", verbose=False)
    sets = kpb.prediction_sets(model, X, Y)
    assert sets.guarantee.n == found.n
    x, y = blobs(4000, seed=1)
    assert sets.predict(x)[range(4000), y].mean() > 0.9
    assert kpb.verify(sets.guarantee, kpb.export(model, found), X, Y).problems == []


@pytest.mark.slow
def test_a_bayesian_model_widens_its_intervals_where_it_is_unsure(tmp_path):
    def rows(count, seed):
        random = np.random.default_rng(seed)
        x = random.uniform(-1, 1, (count, 1)).astype("float32")
        return x, x[:, 0] + np.exp(1.5 * x[:, 0] - 1) * random.normal(size=count)

    net = keras.Sequential([keras.Input((1,)), kpb.layers.Dense(16, "relu"), kpb.layers.Dense(2)])
    net.compile("adam", kpb.PacBayesLoss(net, n=1000, objective="elbo", likelihood="normal"))
    net.fit(*rows(1000, 0), epochs=15, verbose=0)
    sets = kpb.prediction_sets(net, *rows(1000, 1))
    x, y = rows(5000, 2)
    low, high = sets.predict(x).T
    assert 0.9 < np.mean((low <= y) & (y <= high)) < 0.95
    assert (high - low)[x[:, 0] > 0.5].mean() > 3 * (high - low)[x[:, 0] < -0.5].mean()
    assert kpb.verify(sets.guarantee, net, *rows(1000, 1)).problems == []

    sets.save(tmp_path / "sets.json")
    net.save(tmp_path / "net.keras")
    again = kpb.PredictionSets.load(
        tmp_path / "sets.json", keras.saving.load_model(tmp_path / "net.keras")
    )
    np.testing.assert_allclose(again.predict(x[:1])[0], [low[0], high[0]], atol=1e-5)
    with pytest.raises(kpb.CertificationError, match="trained or certified on"):
        kpb.prediction_sets(net, *rows(1000, 0))


def test_a_plan_for_two_networks():
    other = good()
    other.set_weights([np.eye(4, 3), np.array([1.0, 0, 0])])
    plan = kpb.plan_labels(good(), X, 100, baseline=other, held_out=True)
    new, old = (each.predict(X[plan.rows], verbose=0).argmax(axis=1) for each in (good(), other))
    assert (new != old).all()
    assert kpb.verify(plan.certify(Y[plan.rows]), good(), X).problems == []
