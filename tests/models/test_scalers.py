"""A `Normalization` that was adapted on the certified rows."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers
from scipy import stats
from support import certify, compiled, mlp, untrained
from support_numpy import blobs, inverse_kl

import keras_pacbayes as kpb
from keras_pacbayes.models.scalers import code_length

pytestmark = pytest.mark.filterwarnings("ignore:The posterior has not learnt")

X, Y = blobs(200)
X = X * np.float32([1, 30, 1e-3, 0]) + np.float32([0, 500, 0, 7])


def scaler(x=X):
    layer = layers.Normalization()
    layer.adapt(x)
    return layer


def by_hand(layer=None):
    return keras.Sequential([keras.Input((4,)), layer or scaler(), kpb.layers.Dense(3)])


@pytest.mark.parametrize("length", [1, 2])
def test_the_code_is_a_probability(length):
    """By Kraft's inequality, the bound then holds for all rounded scalers at once."""
    sequences = itertools.product(range(-150, 151), repeat=length)
    total = sum(np.exp(-code_length(each)) for each in sequences)
    assert 0.95 < total < 1


@pytest.mark.backend
@pytest.mark.parametrize("convert", [False, True])
def test_the_model_runs_with_rounded_statistics_and_pays_for_them(convert, tmp_path):
    original = scaler()
    model = compiled(untrained(mlp(original)) if convert else by_hand(original), 200)
    model.fit(X, Y, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    c = certify(loaded, X, Y)
    assert kpb.verify(c, model, X, Y)

    exported = kpb.export(model, certify(model, X, Y, predictor="draw")).layers[0]
    mean, variance = (np.ravel(each).astype(float) for each in (exported.mean, exported.variance))
    exponents, halves = np.log2(variance) / 2, 2 * mean / np.sqrt(variance)
    np.testing.assert_array_equal([exponents, halves], np.round([exponents, halves]))
    np.testing.assert_array_less(np.abs(mean - X.mean(0)), 0.251 * np.sqrt(variance))
    price = np.log(256) + code_length(exponents) + code_length(halves)
    budget = (c.kl + price + np.log(2 * np.sqrt(200) / 0.04)) / 200
    assert c.bound == pytest.approx(inverse_kl(c.terms["risk_bound"], budget))
    assert "which is paid for" in " ".join(c.assumptions)
    assert np.allclose(np.ravel(original.mean), X.mean(0), atol=1e-3) == convert
    assert kpb.next_stage(model).log_priors() == pytest.approx(price - np.log(256))


@pytest.mark.slow
def test_coverage_when_the_scaler_holds_the_labels():
    """It is adapted on one class, and each input has a column of its own. The true risk is 1/2."""
    generator, columns, rows, found = np.random.default_rng(0), 400, 80, []
    for _ in range(10):
        y = generator.integers(2, size=rows)
        x = np.eye(columns, dtype="float32")[generator.integers(columns, size=rows)]
        inputs = keras.Input((columns,))
        own = layers.Dot(-1)([inputs, layers.ReLU(max_value=3.0)(scaler(x[y == 1])(inputs))])
        head = layers.Dense(1, use_bias=False, kernel_initializer="ones")
        model = untrained(keras.Model(inputs, head(own - 2)), prior_scale=0.01)
        c = certify(model, x, y, duplicates="natural")
        unpaid = inverse_kl(c.terms["risk_bound"], np.log(2 * np.sqrt(rows) / 0.04) / rows)
        found.append([c.bound, unpaid])
    failures, without_the_price = (np.array(found) < 0.5).sum(axis=0)
    assert failures <= stats.binom.ppf(0.99, 10, 0.05) < without_the_price


@pytest.mark.parametrize("predictor", ["prior", "mean"])
def test_a_bound_that_does_not_pay_asks_about_the_scalers_rows(predictor):
    model = untrained(mlp(scaler()), prior_scale=0.1)
    with pytest.raises(kpb.CertificationError, match="adapted on rows that were not recorded"):
        kpb.holdout_bound(model, X, Y, predictor=predictor)
    declared = {"predictor": predictor, "trained_on": (X[:9], Y[:9]), "held_out": True}
    assert (
        "scaler was adapted on none"
        in kpb.holdout_bound(model, X[9:], Y[9:], **declared).provisos[0]
    )
    assert "log_priors" in kpb.certify_metrics(model, X, Y, "error").terms


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.scaler, self.head = layers.Normalization(), layers.Dense(3)

    def call(self, rows):
        return self.head(self.scaler(rows))


def test_a_scaler_that_a_copy_renames_is_paid_for_all_the_same():
    network = Subclassed()
    network.scaler.adapt(X)
    network(X[:2])
    assert untrained(network).log_priors() == untrained(mlp(scaler())).log_priors()


def test_adapting_again_is_noticed():
    net = compiled(by_hand(), 200)
    net.layers[0].adapt(X)
    with pytest.raises(kpb.CertificationError, match="changed after"):
        certify(net, X, Y)


@pytest.mark.parametrize("is_nested", [False, True])
def test_rounding_never_changes_another_trained_model(is_nested):
    shared = keras.Sequential([keras.Input((4,)), scaler()]) if is_nested else scaler()
    other = mlp(shared, layers.Dropout(0.1))
    other.layers[-1].bias.assign([0.3, 0.0, 0.0])
    before = other.predict(X, verbose=0)
    with pytest.raises(kpb.CertificationError, match="Adapt a new `Normalization`"):
        kpb.PacBayesLoss(by_hand(shared), 200)
    np.testing.assert_array_equal(other(X), before)


def test_a_scaler_with_declared_rows_is_neither_rounded_nor_paid_for():
    model = kpb.make_stochastic(mlp(scaler(X[:50])), prior_data=(X[:50], Y[:50]))
    assert model.log_priors() == pytest.approx(np.log(256))  # The head is new all the same.
    np.testing.assert_allclose(np.ravel(model.network.layers[0].mean), X[:50].mean(0), atol=1e-3)
