"""On the certified rows, `export(...).predict` has the measured loss: for every model and loss."""

import dataclasses

import keras
import numpy as np
import pytest
import zoo
from keras import layers, ops
from scipy.special import expit, softmax
from support import certify, compiled, mlp, move_posterior, untrained
from support_numpy import blobs

import keras_pacbayes as kpb
from keras_pacbayes import losses
from keras_pacbayes.losses.resolving import BY_NAME

X, Y = blobs(60)
ONE_HOT, TARGETS = np.eye(3)[Y], np.clip(X[:, :3], -0.5, 1)
COSTS = np.array([[0, 1, 7], [2, 0, 1], [0.3, 5, 0]])


def true_class(probabilities):
    return probabilities[np.arange(len(Y)), Y]


# Each loss with its labels, and its value for each row of an exported model's outputs.
LOSSES = {
    "zero_one": ("zero_one", Y, lambda z: z.argmax(1) != Y),
    "bounded_cross_entropy": (
        losses.BoundedCrossEntropy(0.05),
        Y,
        lambda z: np.log(0.05 + 0.95 * true_class(softmax(z, 1))) / np.log(0.05),
    ),
    "expected_error": ("expected_error", Y, lambda z: 1 - true_class(softmax(z, 1))),
    "multi_label": ("multi_label", ONE_HOT, lambda z: (z > 0) != ONE_HOT),
    "brier": ("brier", Y, lambda z: np.square(softmax(z, 1) - ONE_HOT).sum(1)),
    "floored_cross_entropy": (
        losses.FlooredCrossEntropy(0.3),
        Y,
        lambda z: -np.log(true_class(softmax(z, 1))),
    ),
    "cost": (losses.Cost(COSTS), Y, lambda z: COSTS[Y, z.argmax(1)]),
    "squared_error": (losses.SquaredError(-0.5, 1), TARGETS, lambda z: np.square(z - TARGETS)),
    "absolute_error": (
        losses.AbsoluteError([-0.5, -0.7, -1], 1),
        TARGETS,
        lambda z: np.abs(z - TARGETS),
    ),
    "outside_tolerance": (
        losses.OutsideTolerance(2),
        TARGETS,
        lambda z: (np.abs(z - TARGETS) > 2).any(1),
    ),
}


def predicted(model, certificate, x=X):
    return kpb.export(model, certificate).predict(x, verbose=0)


def test_the_table_has_every_loss():
    assert {*LOSSES, "dice"} == set(BY_NAME)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_every_loss(name, tmp_path):
    loss, y, by_row = LOSSES[name]
    model = move_posterior(untrained())
    certificate = certify(model, X, y, loss=loss, predictor="draw")
    kpb.export(model, certificate).save(tmp_path / "plain.keras")
    shipped = keras.saving.load_model(tmp_path / "plain.keras", safe_mode=True)
    measured = by_row(shipped.predict(X, verbose=0)).mean()
    assert measured == pytest.approx(certificate.empirical_risk, rel=1e-4)
    found = kpb.verify(certificate, shipped, X, y)
    assert (found.problems, found.cautions) == ([], [])


def test_dice():
    model = untrained(keras.Sequential([keras.Input((4, 1)), layers.Dense(1)]))
    x, y = X[..., None], X[..., None] > 0.5
    certificate = certify(model, x, y, loss="dice", predictor="draw")
    masks = predicted(model, certificate, x) > 0
    sizes = masks.sum((1, 2)) + y.sum((1, 2))
    each = np.where(sizes, 1 - 2 * (masks & y).sum((1, 2)) / np.maximum(sizes, 1), 0)
    assert each.mean() == pytest.approx(certificate.empirical_risk, rel=1e-4)


def test_an_unbounded_loss_is_not_clipped():
    model, loss = untrained(), losses.Unbounded("squared_error")
    options = {
        "method": "chernoff",
        "cumulant": kpb.chernoff.SecondMoment(1e5),
        "predictor": "draw",
    }
    certificate = certify(model, X, TARGETS, loss=loss, **options)
    measured = np.square(predicted(model, certificate) - TARGETS).mean()
    assert measured == pytest.approx(certificate.empirical_risk, rel=1e-4)
    assert "provided that the user's unproved assumption" in str(certificate).splitlines()[0]
    grouped = certify(untrained(), X, TARGETS, loss=loss, groups=np.arange(60) // 2, **options)
    assert "holds for a group's mean loss" in str(grouped).splitlines()[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.NAMES)
def test_every_model(name):
    network, x, _ = zoo.build(name)
    model, y = move_posterior(untrained(network)), np.zeros((len(x), 3))
    loss = losses.SquaredError(-0.2, 0.3)
    certificate = certify(model, x, y, loss=loss, predictor="draw")
    measured = np.square(predicted(model, certificate, x)).mean()
    assert measured == pytest.approx(certificate.empirical_risk, rel=1e-4)


@pytest.mark.backend
@pytest.mark.parametrize("route", ["prior", "mean", "network", "adapters"])
def test_every_fixed_predictor(route):
    loss, y, by_row = LOSSES["squared_error"]
    if route == "adapters":
        model = move_posterior(kpb.add_lora(mlp(), layers="head", prior_source="untrained"))
        certificate = certify(model, X, y, loss=loss, predictor="draw")
    else:
        model = mlp() if route == "network" else move_posterior(untrained())
        predictor = None if route == "network" else route
        certificate = kpb.holdout_bound(model, X, y, loss=loss, predictor=predictor, held_out=True)
    measured = by_row(predicted(model, certificate)).mean()
    assert measured == pytest.approx(certificate.empirical_risk, rel=1e-4)
    assert kpb.verify(certificate, model, X, y)


@pytest.mark.parametrize(("units", "activation"), [(3, "softmax"), (1, "sigmoid"), (1, None)])
def test_floored_outputs_stay_what_they_were(units, activation):
    network, y = mlp(classes=units, activation=activation), Y % max(units, 2)
    certificate = kpb.holdout_bound(network, 9 * X, y, loss=losses.FlooredCrossEntropy(0.1))
    raw, outputs = network.predict(9 * X, verbose=0), predicted(network, certificate, 9 * X)
    if activation is None:
        raw, outputs = expit(raw), expit(outputs)
    np.testing.assert_allclose(outputs, 0.9 * raw + 0.1 / max(units, 2), atol=1e-5)


@pytest.mark.backend
def test_only_the_scored_output_of_several_is_clipped():
    rows = keras.Input((4,))
    network = keras.Model(rows, {name: layers.Dense(3, name=name)(rows) for name in "pq"})
    loss = {"q": losses.SquaredError(-0.5, 1)}
    certificate = kpb.holdout_bound(network, X, {"q": TARGETS}, loss=loss)
    outputs, raw = predicted(network, certificate), network.predict(X, verbose=0)
    np.testing.assert_allclose(outputs["p"], raw["p"], atol=1e-6)
    np.testing.assert_allclose(outputs["q"], np.clip(raw["q"], -0.5, 1), atol=1e-6)


class ById(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.table = layers.Embedding(10, 1)

    def build(self, shape):
        self.table.build(shape)

    def call(self, ids):
        return self.table(ids[:, 0] % 10)


@pytest.mark.backend
def test_a_subclassed_model_keeps_its_integer_inputs():
    network, x = ById(), (10**9 + np.arange(60, dtype="int32"))[:, None]
    network(x)
    network.set_weights([np.arange(10.0)[:, None]])
    y = np.minimum(x % 10, 5)
    certificate = kpb.holdout_bound(network, x, y, loss=losses.SquaredError(0, 5))
    np.testing.assert_array_equal(predicted(network, certificate, x), y)
    assert "provided that all targets lie between 0.0 and 5.0" in str(certificate).splitlines()[0]
    as_floats = kpb.export(network, dataclasses.replace(certificate, input_dtypes=[]))
    assert "differs from the network inside" in kpb.verify(certificate, as_floats, x, y).problems[0]


@pytest.mark.backend
def test_a_wrapped_export_keeps_its_outputs_names_and_takes_other_lengths():
    rows = keras.Input((None, 4))
    network = keras.Model(rows, [layers.Dense(3, name=name)(rows) for name in "za"])
    loss, y = {"z": losses.SquaredError(-0.5, 1)}, {"z": TARGETS[:, None]}
    exported = kpb.export(network, kpb.holdout_bound(network, X[:, None], y, loss=loss))
    assert exported.output_names == ["z", "a"]
    assert exported(np.ones((2, 7, 4)))[0].shape == (2, 7, 3)


def test_an_export_that_has_lost_its_mask_is_not_bounded_again():
    network = keras.Sequential(
        [keras.Input((4,), dtype="int32"), layers.Embedding(99, 3, mask_zero=True)]
    )
    x = np.stack([1 + np.arange(60), Y, Y, 0 * Y], axis=1)
    certificate = kpb.holdout_bound(network, x, x % 3, loss="floored_cross_entropy")
    with pytest.raises(kpb.CertificationError, match="drops their mask"):
        kpb.holdout_bound(kpb.export(network, certificate), x, x % 3)


def test_verify_tells_whether_a_model_clips():
    network, loss = mlp(), losses.SquaredError(-0.5, 1)
    certificate = kpb.holdout_bound(network, X, TARGETS, loss=loss)
    assert "`export` builds it in" in kpb.verify(certificate, network, X, TARGETS).cautions[0]
    wider = kpb.holdout_bound(network, X, TARGETS, loss=losses.SquaredError(-0.5, 9))
    assert "does not clip" in kpb.verify(certificate, kpb.export(network, wider)).problems[0]


class Capped(layers.Layer):
    """Its config forgets the cap, which made-up inputs never reach."""

    def __init__(self, cap=100.0, **kwargs):
        super().__init__(**kwargs)
        self.cap = cap

    def call(self, x):
        return ops.minimum(x, self.cap)

    def get_config(self):
        return {"name": self.name}


def test_a_copy_that_differs_only_on_the_real_rows_is_refused():
    with pytest.warns(UserWarning, match="complete `get_config`"):
        model = kpb.make_stochastic(mlp(Capped(2.0)), prior_data=blobs(seed=1))
    with pytest.raises(kpb.CertificationError, match="that `export` makes gives other outputs"):
        certify(model, X, Y, predictor="draw")


def test_trained_stochastic_layers_are_not_measured_at_their_prior():
    network = keras.Sequential([keras.Input((4,)), kpb.layers.Dense(3)])
    network.layers[0].weight_distribution.trainable_variables[0].assign(np.eye(4, 3))
    with pytest.raises(kpb.CertificationError, match="has trained layers from"):
        kpb.holdout_bound(network, X, Y)


def test_keras_own_export_points_to_ours(tmp_path):
    with pytest.raises(ValueError, match=r"kpb\.export\(model, certificate\)"):
        compiled(untrained(), 60).export(tmp_path)
