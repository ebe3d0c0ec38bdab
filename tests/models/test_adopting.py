"""Plain Keras models of `kpb.layers`, with no conversion."""

import keras
import numpy as np
import pytest
from keras import layers
from support import certify, compiled, move_posterior, untrained
from support_numpy import blobs, run_python

import keras_pacbayes as kpb
from keras_pacbayes.callbacks import BoundMonitor, CertifyOnEnd
from keras_pacbayes.models import views

X, Y = blobs(320)


def sequential(*hidden):
    return keras.Sequential([keras.Input((4,)), *hidden, kpb.layers.Dense(3, name="head")])


def functional():
    rows = keras.Input((4,))
    hidden = layers.Concatenate()([kpb.layers.Dense(6, "relu")(rows), rows])
    return keras.Model(rows, kpb.layers.Dense(3)(hidden))


@pytest.mark.backend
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


@pytest.mark.backend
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


@pytest.mark.parametrize("is_loaded", [False, True])
def test_its_training_rows_are_recorded_as_a_converted_models_are(is_loaded, tmp_path):
    net = compiled(sequential(), len(Y))
    if is_loaded:
        net.save(tmp_path / "net.keras")
        net = keras.saving.load_model(tmp_path / "net.keras")
    options = {"validation_data": blobs(40, seed=1), "callbacks": [BoundMonitor(None)]}
    assert "val_error" in net.fit(X, Y, verbose=0, **options).history
    for call in (
        lambda: kpb.holdout_bound(net, X, Y),
        lambda: kpb.SelectiveClassifier.for_error(net, X, Y, error=0.9),
        lambda: kpb.DriftMonitor.calibrate(net, X),
    ):
        with pytest.raises(kpb.CertificationError, match="the posterior was trained"):
            call()
    found = kpb.holdout_bound(net, *blobs(100, seed=2))
    assert (found.predictor, found.provisos) == ("mean", [])
    move_posterior(views.as_stochastic(net))  # As any custom loop might.
    net.fit(X, Y, verbose=0)
    assert "declared, not checked" in kpb.holdout_bound(net, *blobs(100, seed=3)).provisos[0]


@pytest.mark.backend
@pytest.mark.parametrize("prepare", [lambda net: net, lambda net: compiled(net, 320), untrained])
def test_an_ordinary_loss_evaluates_but_does_not_train(prepare):
    model = prepare(sequential())
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert model.evaluate(X, Y, verbose=0) > 0
    with pytest.raises(ValueError, match='objective="elbo"'):
        model.fit(X, Y, verbose=0)
    assert kpb.sample_predictions(model, X, 2).std(axis=0).all()


@pytest.mark.parametrize(
    "again", [kpb.next_stage, lambda m: kpb.make_stochastic(m, prior_data=(X, Y))]
)
def test_a_trained_posterior_is_kept_when_it_becomes_a_prior(again, tmp_path):
    net = compiled(sequential(), len(Y))
    net.fit(X, Y, epochs=3, verbose=0)
    trained = net.layers[0].posterior
    mean, spread = trained.mean(), trained.stddev()
    kpb.PacBayesLoss(net, len(Y), "elbo", likelihood="categorical")
    kpb.PacBayesLoss(stage := again(net), len(Y), "elbo", likelihood="categorical")
    stage.save(tmp_path / "later.keras")
    (later,) = keras.saving.load_model(tmp_path / "later.keras").distributions
    for each in (net.layers[0].posterior, later.posterior, later.prior):
        np.testing.assert_allclose([each.mean(), each.stddev()], [mean, spread], 1e-5, 1e-6)


@pytest.mark.backend
def test_a_prior_that_changes_later_is_refused():
    net = compiled(sequential(), len(Y))
    net.layers[0].layer.kernel.assign(np.eye(4, 3))
    with pytest.raises(kpb.CertificationError, match="computed something else"):
        kpb.PacBayesLoss(net, len(Y))
    with pytest.raises(kpb.CertificationError, match="changed after"):
        certify(net, X, Y)


def appended(net):
    net.add(layers.Activation("sigmoid"))
    return net


def wrapped(net):
    rows = keras.Input((4,))
    return keras.Model(rows, keras.ops.sigmoid(net(rows)))


@pytest.mark.parametrize("extend", [appended, wrapped])
def test_a_model_that_is_extended_later_is_not_read_as_the_earlier_one(extend):
    labels = (X[:, 0] > 0).astype("int32")
    net = keras.Sequential([keras.Input((4,)), kpb.layers.Dense(1)])
    compiled(net, len(Y)).fit(X[:160], labels[:160], epochs=2, verbose=0)
    longer = extend(net)
    with pytest.raises(kpb.CertificationError, match="a layer was added"):
        certify(longer, X[:160], labels[:160])
    with pytest.raises(kpb.CertificationError, match="computed something else"):
        kpb.PacBayesLoss(longer, len(Y))
    options = {"predictor": "mean", "trained_on": (X[:160], labels[:160])}
    held_out = kpb.holdout_bound(longer, X[160:], labels[160:], **options)
    decisions = longer.predict(X[160:], verbose=0)[:, 0] > 0.5
    assert held_out.empirical_risk == pytest.approx(np.mean(decisions != labels[160:]))


def test_a_stochastic_layer_that_is_added_later_is_named_as_the_cause():
    net = compiled(sequential(), len(Y))
    net.add(kpb.layers.Dense(3))
    with pytest.raises(kpb.CertificationError, match="from new layers"):
        kpb.PacBayesLoss(net, len(Y))


def test_converting_trained_layers_without_their_record_needs_their_rows():
    net = compiled(sequential(kpb.layers.Dense(4)), len(Y))
    untrained(net)  # Until it trains, there are none.
    net.fit(X, Y, verbose=0)
    reused = keras.Sequential([keras.Input((4,)), *net.layers[1:]])
    with pytest.raises(kpb.CertificationError, match="Pass them as `prior_data`"):
        kpb.make_stochastic(reused, prior_source="pretrained")
    assert kpb.make_stochastic(reused, prior_data=(X, Y)).kl() == 0


def test_a_clone_is_a_new_model():
    net = compiled(sequential(), len(Y))
    clone = compiled(keras.models.clone_model(net), len(Y))
    assert certify(clone, X, Y).kl == 0


def test_a_weights_file_is_loaded_after_the_loss_is_made(tmp_path):
    net, path = compiled(sequential(), len(Y)), tmp_path / "net.weights.h5"
    net.fit(X, Y, verbose=0)
    net.save_weights(path)
    early, late = sequential(), compiled(sequential(), len(Y))
    early.load_weights(path)
    with pytest.raises(kpb.CertificationError, match="and then load it"):
        kpb.PacBayesLoss(early, len(Y))
    late.load_weights(path)
    assert kpb.verify(certify(net, X, Y), late, X, Y)


def test_settings_that_no_layer_takes_are_named():
    with pytest.raises(ValueError, match="No layer takes `prior_scale`"):
        untrained(sequential(), prior_scale=0.1)


class Gain(keras.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=shape[1:], initializer="random_normal")

    def call(self, rows):
        return rows * self.gain


def built_before(layer):
    """Moved too little for any test of its weights' distribution to tell."""
    layer.build((None, 4))
    layer.weights[0].assign(layer.weights[0] + 1e-3)
    return sequential(kpb.layers.Stochastic(layer))


def given_weights():
    start = keras.initializers.Constant(np.arange(16.0).reshape(4, 4))
    return sequential(kpb.layers.Dense(4, kernel_initializer=start))


@pytest.mark.parametrize(
    "make",
    [
        Gain,
        lambda: layers.LSTM(2),
        layers.LayerNormalization,
        lambda: layers.EinsumDense("abc,cde->abde", (2, 2, 2), bias_axes="e"),
        lambda: layers.SeparableConv1D(2, 2, bias_initializer=keras.initializers.Constant(0.1)),
        lambda: layers.Dense(1, kernel_initializer="orthogonal", dtype="mixed_bfloat16"),
    ],
)
def test_new_layers_of_any_kind_are_taken(make):
    body = [layers.Reshape((2, 2)), kpb.layers.Stochastic(make()), layers.Flatten()]
    assert certify(compiled(sequential(*body), len(Y)), X, Y).kl == 0


def reused():
    rows, dense = keras.Input((4,)), kpb.layers.Dense(4)
    return keras.Model(rows, dense(dense(rows)))


def two_outputs():
    rows = keras.Input((4,))
    return keras.Model(rows, [kpb.layers.Dense(2)(rows), kpb.layers.Dense(2)(rows)])


def attending():
    rows = keras.Input((4,))
    tokens, attention = layers.Reshape((2, 2))(rows), layers.MultiHeadAttention(1, 2)
    hidden = kpb.layers.Stochastic(attention)(tokens, tokens, use_causal_mask=True)
    return keras.Model(rows, kpb.layers.Dense(3)(layers.Flatten()(hidden)))


@pytest.mark.backend
@pytest.mark.slow
@pytest.mark.parametrize("build", [reused, two_outputs, attending])
def test_any_graph_trains_and_ships_as_if_converted(build, tmp_path):
    net = build()
    y = keras.tree.map_structure(lambda _: Y % 2, net.output)
    assert not np.array_equal(net(X, training=True), net(X))
    compiled(net, len(Y)).fit(X, y, verbose=0)
    net.save(tmp_path / "net.keras")
    loaded = keras.saving.load_model(tmp_path / "net.keras")
    np.testing.assert_allclose(loaded(X), net(X), atol=1e-6)
    certificate = certify(net, X, y, predictor="draw")
    assert kpb.verify(certificate, kpb.export(loaded, certificate), X, y)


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
            "fitted to data",
        ),
        (lambda: sequential(kpb.layers.Stochastic(layers.BatchNormalization())), "fitted to data"),
        (lambda: built_before(layers.Dense(4, use_bias=False)), "cannot be told to be new"),
        (lambda: built_before(layers.Embedding(5, 1)), "cannot be told to be new"),
        (lambda: built_before(layers.EinsumDense("ab,bc->ac", 4)), "cannot be told to be new"),
        (lambda: built_before(Gain()), "cannot be told to be new"),
        (given_weights, "cannot be told to be new"),
        (pretrained, "must be untrained"),
    ],
)
def test_what_needs_conversion_is_named_at_once(build, message):
    with pytest.raises(ValueError, match=message):
        kpb.PacBayesLoss(build(), n=100)


def shared(second_use):
    rows, dense = keras.Input((4,)), layers.Dense(3)
    return keras.Model(rows, kpb.layers.Stochastic(dense)(rows) + second_use(dense)(-rows))


class Around(keras.Layer):
    def __init__(self, use):
        super().__init__()
        self.dense, self.use = kpb.layers.Dense(4), use

    def build(self, shape):
        self.dense.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, rows, training=False):
        return self.use(self.dense, rows, training)


def tied(dense, rows, training):
    return dense(rows, training=training) @ keras.ops.transpose(dense.layer.kernel)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: shared(lambda dense: dense), "also used outside"),
        (lambda: shared(kpb.layers.Stochastic), "also used outside"),
        (lambda: sequential(Around(tied)), "also used outside"),
        (lambda: sequential(Around(lambda dense, x, _: dense(x, training=True))), "would draw"),
    ],
)
def test_a_model_whose_predict_is_not_the_posterior_mean_is_refused(build, message):
    with pytest.raises(kpb.CertificationError, match=message):
        kpb.PacBayesLoss(build(), n=100)


def test_weights_that_are_shared_only_after_training_get_no_bound_on_the_mean():
    net = compiled(sequential(Around(lambda dense, x, training: dense(x, training=training))), 160)
    net.fit(X[:160], Y[:160], verbose=0)
    options = {"predictor": "mean", "trained_on": (X[:160], Y[:160])}
    held_out = kpb.holdout_bound(net, X[160:], Y[160:], **options)
    errors = net.predict(X[160:], verbose=0).argmax(1) != Y[160:]
    assert held_out.empirical_risk == pytest.approx(errors.mean())

    rows = keras.Input((4,))
    longer = keras.Model(rows, net(rows) + net.layers[-1].layer(rows))
    with pytest.raises(kpb.CertificationError, match="also used outside"):
        kpb.holdout_bound(longer, X[160:], Y[160:], **options)


@pytest.mark.backend
def test_a_wrapped_layer_keeps_its_mask_in_training():
    body = [layers.Embedding(5, 3, mask_zero=True), layers.GRU(3)]
    wrapped = [kpb.layers.Stochastic(layer, prior_scale=1e-6) for layer in body]
    net = keras.Sequential([keras.Input((4,), dtype="int32"), *wrapped])
    kpb.PacBayesLoss(net, n=100)
    tokens = np.array([[1, 2, 0, 0], [3, 4, 1, 0]], "int32")
    np.testing.assert_allclose(net(tokens, training=True), net(tokens), atol=1e-4)
