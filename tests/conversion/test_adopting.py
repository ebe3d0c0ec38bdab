"""Plain Keras models of `kpb.layers`, with no conversion."""

import keras
import numpy as np
import pytest
from keras import layers
from support import blobs, certify, compiled, run_python, untrained

import keras_pacbayes as kpb
from keras_pacbayes.callbacks import BoundMonitor, CertifyOnEnd

pytestmark = pytest.mark.backend

X, Y = blobs(320)


def sequential(*hidden):
    return keras.Sequential([keras.Input((4,)), *hidden, kpb.layers.Dense(3, name="head")])


def functional():
    rows = keras.Input((4,))
    hidden = layers.Concatenate()([kpb.layers.Dense(6, "relu")(rows), rows])
    return keras.Model(rows, kpb.layers.Dense(3)(hidden))


@pytest.mark.slow
@pytest.mark.parametrize("build", [lambda: sequential(kpb.layers.Dense(16, "relu")), functional])
def test_it_fits_logs_certifies_saves_and_goes_on(build, tmp_path):
    net = build()
    net.compile("adam", kpb.PacBayesLoss(net, n=len(Y)))
    first_lambda, at_end = net.loss.lam, CertifyOnEnd(X, Y, None, passes=2, verbose=False)
    options = {"validation_data": blobs(40, seed=1), "callbacks": [BoundMonitor(None), at_end]}
    logs = net.fit(X, Y, epochs=25, verbose=0, **options).history
    certificate = certify(net, X, Y)
    assert certificate == at_end.certificate
    assert certificate.bound < 0.45
    assert certificate.empirical_risk == pytest.approx(logs["error"][-1], abs=0.05)
    assert certificate.terms["log_priors"] == pytest.approx(2 * np.log(256))
    assert net.loss.lam != pytest.approx(first_lambda)

    net.save(tmp_path / "net.keras")
    loaded = keras.saving.load_model(tmp_path / "net.keras")
    assert type(loaded) is type(net)
    assert kpb.verify(certificate, loaded, X, Y)
    for each in (net, loaded):
        each.fit(X, Y, shuffle=False, verbose=0)
    for ours, theirs in zip(net.get_weights(), loaded.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)

    drawn = certify(loaded, X, Y, predictor="draw")
    exported = kpb.export(loaded, drawn)
    assert np.mean(exported.predict(X, verbose=0).argmax(1) != Y) == pytest.approx(
        drawn.empirical_risk
    )
    exported.save(tmp_path / "plain.keras")
    run_python("import keras, sys; keras.saving.load_model(sys.argv[1])", tmp_path / "plain.keras")


def test_both_ways_have_one_objective():
    """So little noise leaves the value to the means."""

    def value(convert):
        keras.utils.set_random_seed(0)
        net = keras.Sequential([keras.Input((4,)), kpb.layers.Dense(3, prior_scale=1e-6)])
        model = untrained(net) if convert else net
        loss = kpb.PacBayesLoss(model, n=1000)
        layer = model.network.layers[0] if convert else net.layers[0]
        layer.weight_distribution.trainable_variables[0].assign(np.full((4, 3), 0.05))
        return float(loss(Y, model(X, training=True)))

    assert value(convert=False) == pytest.approx(value(convert=True), rel=1e-4)


def test_its_training_rows_are_never_taken_for_fresh_ones():
    net = compiled(sequential(), len(Y))
    for call in (
        lambda: kpb.holdout_bound(net, X, Y, predictor="mean"),
        lambda: kpb.SelectiveClassifier.for_error(net, X, Y, error=0.9),
        lambda: kpb.DriftMonitor.calibrate(net, X),
    ):
        with pytest.raises(kpb.CertificationError, match="rows were not recorded"):
            call()
    assert kpb.holdout_bound(net, X, Y).predictor == "prior"


def test_a_prior_that_changes_later_is_refused():
    net = compiled(sequential(), len(Y))
    net.layers[0].layer.kernel.assign(np.eye(4, 3))
    kpb.PacBayesLoss(net, len(Y))  # Which must not record the prior anew.
    with pytest.raises(kpb.CertificationError, match="changed after"):
        certify(net, X, Y)


def reused():
    rows, dense = keras.Input((4,)), kpb.layers.Dense(4)
    return keras.Model(rows, dense(dense(rows)))


def two_outputs():
    rows = keras.Input((4,))
    return keras.Model(rows, [kpb.layers.Dense(2)(rows), kpb.layers.Dense(2)(rows)])


def pretrained():
    net = sequential()
    net.layers[0].layer.bias.assign([0.1, 0.2, 0.3])
    return net


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sequential(layers.Dense(4, name="plain")), "'plain' are not stochastic"),
        (lambda: sequential(layers.Dense(4, trainable=False)), "if they are to stay frozen"),
        (
            lambda: sequential(layers.BatchNormalization(center=False, scale=False)),
            "not stochastic",
        ),
        (pretrained, "must be untrained"),
        (reused, "calls a stochastic layer twice"),
        (two_outputs, "once for each output"),
    ],
)
def test_what_needs_conversion_is_named_at_once(build, message):
    with pytest.raises(ValueError, match=message):
        kpb.PacBayesLoss(build(), n=100)


def test_a_wrapped_layer_keeps_its_mask_in_training():
    body = [layers.Embedding(5, 3, mask_zero=True), layers.GRU(3)]
    wrapped = [kpb.layers.Stochastic(layer, prior_scale=1e-6) for layer in body]
    net = keras.Sequential([keras.Input((4,), dtype="int32"), *wrapped])
    kpb.PacBayesLoss(net, n=100)
    tokens = np.array([[1, 2, 0, 0], [3, 4, 1, 0]], "int32")
    np.testing.assert_allclose(net(tokens, training=True), net(tokens), atol=1e-4)
