"""Bounded losses in their own units, and certificates by class."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import stats
from scipy.special import softmax
from sklearn import metrics
from support import certify, compiled, linear, mlp, set_posterior_mean, untrained
from support_numpy import blobs, inverse_kl

import keras_pacbayes as kpb
from keras_pacbayes import losses
from keras_pacbayes.callbacks import BoundMonitor

X, CLASSES = blobs(300)
TARGETS = np.clip(X[:, :3] + 1, [-1, 0, -2], [4, 2, 3])
LOW, HIGH = [-1, 0, -2], [4, 2, 3]
COSTS = [[0, 1, 5], [2, 0, 1], [30, 1, 0.5]]


def clipped(outputs):
    return np.clip(outputs, LOW, HIGH)


# Each with its labels, its largest value, and an independent computation.
CASES = {
    "squared": (
        losses.SquaredError(LOW, HIGH),
        TARGETS,
        18,
        lambda y, z: metrics.mean_squared_error(y, clipped(z)),
    ),
    "absolute": (
        losses.AbsoluteError(LOW, HIGH),
        TARGETS,
        4,
        lambda y, z: metrics.mean_absolute_error(y, clipped(z)),
    ),
    "tolerance": (
        losses.OutsideTolerance(4),
        TARGETS,
        1,
        lambda y, z: np.mean(np.abs(y - z).max(axis=1) > 4),
    ),
    "brier": (
        losses.Brier(),
        CLASSES,
        2,
        lambda y, z: metrics.brier_score_loss(y, softmax(z, axis=1)),
    ),
    "floored": (
        losses.FlooredCrossEntropy(0.03),
        CLASSES,
        math.log(100),
        lambda y, z: metrics.log_loss(y, 0.97 * softmax(z, axis=1) + 0.01),
    ),
    "cost": (
        losses.Cost(COSTS),
        CLASSES,
        30,
        lambda y, z: np.array(COSTS)[y, z.argmax(axis=1)].mean(),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_value_certificate_training_and_saving(name, tmp_path):
    loss, y, largest, reference = CASES[name]
    network = mlp()
    risk = reference(y, np.asarray(network(X), np.float64))
    c = certify(untrained(network, prior_scale=1e-7), X, y, loss=loss, predictor="draw")
    assert c.empirical_risk == pytest.approx(risk, rel=1e-4)
    budget = math.log(2 * math.sqrt(300) / 0.05) / 300
    assert c.bound == pytest.approx(largest * inverse_kl(risk / largest, budget), rel=1e-4)
    c.save(tmp_path / "c.json")
    assert kpb.Certificate.load(tmp_path / "c.json") == c

    model = compiled(untrained(network), 30_000, loss=loss)
    history = model.fit(X, y, 100, 25, callbacks=[BoundMonitor(None)], verbose=0).history
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    trained = certify(loaded, X, y, loss=loaded.loss.loss, passes=10)
    assert trained.empirical_risk < risk / 2
    assert history["error"][-1] == pytest.approx(trained.empirical_risk, rel=0.5, abs=0.01)
    assert kpb.verify(trained, model, X, y)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_coverage_when_the_posterior_memorises_noise(name):
    """Labels are independent of the inputs, so the true risk is that on fresh labels."""
    generator, (loss, labels, largest, _) = np.random.default_rng(0), CASES[name]
    loss = losses.OutsideTolerance(1) if name == "tolerance" else loss
    model, wrong_failures = untrained(mlp(features=90), prior_scale=0.02), 0
    for _ in range(3):
        x, fresh = (generator.normal(size=(count, 90)).astype("float32") for count in (60, 3000))
        y, y_fresh = (labels[generator.integers(300, size=count)] for count in (60, 3000))
        fitted = np.linalg.pinv(x) @ (9 * np.eye(3)[y] if y.ndim == 1 else y)
        set_posterior_mean(model.distributions[0], fitted, np.zeros(3))
        c = certify(model, x, y, loss=loss, predictor="draw")
        true = kpb.holdout_bound(kpb.export(model, c), fresh, y_fresh, loss=loss).empirical_risk
        assert true < c.bound
        wrong_failures += largest * inverse_kl(c.empirical_risk / largest, 3 / 60) < true
    assert wrong_failures == 3


def test_the_statement_is_in_the_losss_units():
    x = np.linspace(0, 1, 5002)[1:-1, None]
    y, loss = 1e5 * x[:, 0], losses.SquaredError(0, 1e5)
    c = certify(linear([0.9e5], 1.0), x, y, loss=loss)
    assert c == certify(linear([0.9e5], 1.0), x, y[:, None], loss=loss)
    root = math.ceil(math.sqrt(c.bound) / 100) * 100
    assert f"its root (RMSE) at most {root:,}, when" in str(c).splitlines()[0]
    assert c.empirical_risk == pytest.approx(1e8 / 3, rel=1e-3)
    assert "vacuous" not in str(c)
    assert "guessing does as well" in str(certify(linear([0.0], 1.0), x, y, loss=loss))


def test_outputs_with_different_ranges_are_averaged_in_their_own_units():
    inputs = keras.Input((4,))
    network = keras.Model(inputs, {name: layers.Dense(1)(inputs) for name in "ab"})
    y = {"a": TARGETS[:, 0], "b": 50 * TARGETS[:, 1]}
    ranges = {"a": (-1, 4), "b": (0, 100)}
    c = kpb.holdout_bound(
        network, X, y, loss={k: losses.AbsoluteError(*v) for k, v in ranges.items()}
    )
    errors = [np.abs(np.clip(network(X)[k][:, 0], *v) - y[k]).mean() for k, v in ranges.items()]
    assert c.empirical_risk == pytest.approx(np.mean(errors), rel=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_nan_output_counts_as_the_largest_loss(name):
    loss, y, largest, _ = CASES[name]
    network = keras.Sequential([mlp(), layers.Lambda(lambda z: z + np.nan)])
    network(X)
    found = kpb.holdout_bound(network, X, y, loss=loss, from_logits=True)
    assert found.empirical_risk == pytest.approx(largest)


def test_a_target_outside_the_range_is_an_error_before_training():
    y, loss = TARGETS.copy(), losses.SquaredError(LOW, HIGH)
    y[250, 1] = 2.5
    model = compiled(untrained(), 300, loss=loss)
    for call in (lambda: model.fit(X, y), lambda: certify(model, X, y, loss=loss)):
        with pytest.raises(ValueError, match=r"holds 2\.5, outside the declared range"):
            call()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: losses.SquaredError(1, 1), "the lower one first"),
        (lambda: losses.SquaredError(0, math.inf), "finite"),
        (lambda: losses.AbsoluteError([0, 0], [1, 1, 1]), "one for each column"),
        (lambda: losses.Cost([[0, -1], [1, 0]]), "none negative"),
        (lambda: losses.Unbounded("huber"), "must be one of"),
        (lambda: certify(untrained(), X, CLASSES, loss=losses.Cost(np.eye(2))), "2 rows for 3"),
        (lambda: certify(untrained(), X, X[:, 0], loss=losses.SquaredError(-9, 9)), "each column"),
        (lambda: certify(untrained(), X, TARGETS, loss="squared_error"), r"SquaredError\(low"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def rare_positives(rows, seed):
    """A classifier of the sign misses 2.3% of the negatives and 31% of the rare positives."""
    generator = np.random.default_rng(seed)
    y = generator.random(rows) < 0.05
    return generator.normal(np.where(y, 0.5, -2)[:, None], size=(rows, 2)).astype("float32"), y


@pytest.mark.slow
def test_coverage_by_class():
    model, true, pooled_failures = linear([9.0, 0.0], 1e-6), stats.norm.cdf([-2, -0.5]), 0
    for seed in range(4):
        x, y = rare_positives(3000, seed)
        found = kpb.certify_per_class(model, x, y, predictor="draw")
        pooled_failures += certify(model, x, y, predictor="draw").bound < true[1]
        for label, c in found.items():
            assert (c.n, c.delta) == (np.sum(y == label), 0.05)
            budget = math.log(2 * math.sqrt(c.n) / 0.025) / c.n
            measured = np.mean((x[y == label, 0] > 0) != label)
            assert true[label] < c.bound == pytest.approx(inverse_kl(measured, budget))
    assert pooled_failures == 4
    assert found[0].digests["network"] == found[1].digests["network"]
    assert "whose true class is 1" in str(found[1]).splitlines()[0]
    assert kpb.verify(found[1], model, x, y)


def test_classes_from_a_shuffled_dataset_and_rare_ones():
    model, (x, y) = linear([9.0, 0.0], 1e-6), rare_positives(1000, 0)
    shuffled = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(1000).batch(64)
    found = kpb.certify_per_class(model, shuffled, classes=[1], passes=2, verbose=False)
    assert found == kpb.certify_per_class(model, x, y, classes=[1], passes=2, verbose=False)
    with pytest.raises(kpb.CertificationError, match="on all classes"):
        kpb.SelectiveClassifier.from_certificate(model, found[1], 0.9)
    with pytest.raises(kpb.CertificationError, match=r"classes \[1\] have fewer"):
        kpb.certify_per_class(model, x[:40], y[:40])
    with pytest.raises(ValueError, match="from 0 to 1"):
        kpb.certify_per_class(model, x, y, classes=[2])


@pytest.mark.backend
def test_large_targets_are_not_rounded_to_float32():
    network = keras.Sequential([mlp(classes=1), layers.Rescaling(0.0, offset=1.7e9)])
    network(X)
    misses = np.random.default_rng(0).uniform(-60, 60, 300)
    for loss, expected in [
        (losses.OutsideTolerance(10), np.mean(np.abs(misses) > 10)),
        (losses.SquaredError(1.7e9 - 100, 1.7e9 + 100), np.mean(misses**2)),
    ]:
        found = kpb.holdout_bound(network, X, 1.7e9 + misses, loss=loss)
        assert found.empirical_risk == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("loss", ["brier", "floored_cross_entropy", "expected_error"])
def test_probabilities_are_not_renormalised_in_silence(loss):
    with pytest.raises(ValueError, match="do not add up to 1"):
        kpb.holdout_bound(mlp(activation="sigmoid"), X, CLASSES, loss=loss)
    assert kpb.holdout_bound(mlp(activation="softmax"), X, CLASSES, loss=loss).n == 300


def test_an_assumption_on_all_data_is_not_applied_to_a_class():
    cumulant = kpb.chernoff.SecondMoment(0.001)
    with pytest.raises(kpb.CertificationError, match="within a class"):
        kpb.certify_per_class(untrained(), X, CLASSES, method="chernoff", cumulant=cumulant)
