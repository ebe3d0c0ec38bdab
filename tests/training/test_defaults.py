"""`compile` and `fit` with no settings, and what a user can say or be told."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits
from support import as_if_fitted, certify, compiled, mlp, move_posterior, untrained
from support_numpy import blobs, inverse_kl

import keras_pacbayes as kpb
from keras_pacbayes.bounds import localized
from keras_pacbayes.bounds.classical import Terms
from keras_pacbayes.callbacks import BoundMonitor

X, Y = blobs(256)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The posterior has not learnt")
def test_the_defaults_learn_digits_from_a_random_prior():
    x, y = load_digits(return_X_y=True)
    model = untrained(mlp(layers.Dense(64, "relu"), classes=10, features=64))
    model.compile("adam", kpb.PacBayesLoss(model, len(y)))
    logs = model.fit(x / 16, y, epochs=12, verbose=0, callbacks=[BoundMonitor(None)]).history
    certificate = certify(model, x / 16, y, passes=20)
    assert certificate.bound < 0.6
    assert logs["certificate_estimate"][-1] == pytest.approx(certificate.bound, abs=0.04)


@pytest.mark.backend
def test_a_learnt_scale_stays_on_its_grid_and_is_paid_for():
    model = untrained(mlp(layers.Dense(4), layers.LayerNormalization()))
    assert [each.learns_scale for each in model.distributions] == [True, False, True]
    head, scales = model.distributions[-1], set()
    for raw in np.linspace(-1, 1, 700):
        head._growth.assign(raw)
        scales.add(head.prior_scale)
    assert len(scales) == 256
    head._growth.assign(0.1234)
    assert float(head._unit(keras.ops)) == pytest.approx(head.prior_scale, rel=1e-6)
    np.testing.assert_allclose(head.prior.stddev(), head.prior_scale, rtol=1e-6)
    c = certify(move_posterior(model, size=0.01), X, Y)
    budget = (c.kl + 2 * np.log(256) + np.log(2 * np.sqrt(256) / 0.04)) / 256
    assert c.bound == pytest.approx(inverse_kl(c.terms["risk_bound"], budget))
    assert "the choice on it is paid for" in " ".join(c.assumptions)


@pytest.mark.parametrize("options", [{"prior_scale": 0.1}, {"prior_scale_grid": [0.1, 1.0]}])
def test_a_scale_that_is_given_is_not_learnt(options):
    assert not untrained(**options).distributions[0].learns_scale


def test_the_next_stage_starts_from_the_learnt_scale():
    model = as_if_fitted(untrained(), size=0.05)
    (earlier,), (later,) = model.distributions, kpb.next_stage(model).distributions
    assert earlier.prior_scale != earlier.initial_scale
    np.testing.assert_allclose(later.prior.stddev(), earlier.posterior.stddev(), rtol=1e-5)


@pytest.mark.parametrize("tilt", [0.0, 12.0])
def test_the_default_objective_is_the_phi_form(tilt):
    terms, point = (
        Terms(0.03, 100.0, 30_000, 0.035),
        localized.GridPoint(12_000, tilt, -0.75 * tilt),
    )
    exact = localized.phi_form(terms, point, localized.GRID_SIZE)
    assert localized.phi_estimate(terms, point) == pytest.approx(exact, rel=1e-6)


def test_kl_weight_changes_the_objective_and_not_what_is_shown(tmp_path):
    def logs(weight):
        keras.utils.set_random_seed(0)
        model = compiled(
            move_posterior(untrained(prior_scale=0.1), 1.0), 256, 0.0, kl_weight=weight
        )
        found = model.fit(X, Y, shuffle=False, verbose=0, callbacks=[BoundMonitor(None)]).history
        return model, found

    (_, whole), (model, light) = logs(1.0), logs(0.1)
    assert light["loss"][0] < whole["loss"][0] - 0.01
    for name in ("kl", "certificate_estimate", "equation3_estimate"):
        assert light[name] == pytest.approx(whole[name])
    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").loss.kl_weight == 0.1


def trained():
    (network := mlp()).layers[0].bias.assign([1.0, 0.0, 0.0])
    return kpb.make_stochastic(network, prior_source="pretrained")


@pytest.mark.parametrize(
    ("make", "optimizer", "size", "cause"),
    [
        (untrained, keras.optimizers.Adam(1.0), 1, "rate of 1 is too high"),
        (untrained, "adam", 1000, "Start the model with a `keras.layers.Normalization`"),
        (lambda: untrained(prior_scale=1e-3), "adam", 1, "Leave `prior_scale` out"),
        (trained, "adam", 1, "'head' look trained"),
        (untrained, keras.optimizers.Adam(), 1, 'Compile with "adam", by name'),
        (lambda: keras.Sequential([keras.Input((4,)), kpb.layers.Dense(3)]), "adam", 1, "8 steps"),
    ],
)
def test_a_fit_that_ends_at_chance_names_its_own_cause(make, optimizer, size, cause):
    model = make()
    model.compile(optimizer, kpb.PacBayesLoss(model, 256))
    with pytest.warns(UserWarning, match=f"has not learnt.*{cause}"):
        model.fit(size * X, np.random.default_rng(1).permutation(Y), verbose=0)


@pytest.mark.parametrize(
    "declared", [{"prior_source": "pretrained"}, {"prior_data": (X[:, :1], Y)}]
)
def test_each_layer_is_new_or_trained_whatever_was_declared(declared):
    body = [layers.Embedding(50, 8), layers.Embedding(50, 8), layers.GRU(4), layers.Dense(8)]
    inputs = keras.Input((1,))
    tokens = keras.ops.cast(keras.ops.abs(inputs), "int32")
    hidden = body[3](body[2](body[0](tokens) + body[1](tokens)))
    network = keras.Model(inputs, layers.Dense(3)(hidden))
    body[1].embeddings.assign(body[1].embeddings + np.linspace(-1e-3, 1e-3, 8))
    body[3].bias.assign(np.full(8, 1e-3))
    model = kpb.make_stochastic(network, **declared)
    assert [each.learns_scale for each in model.distributions] == [True, False, True, False, True]
    assert [each.gain for each in model.distributions] == [16, 1, 16, 1, 16]


def test_a_networks_own_train_step_is_not_dropped_in_silence():
    class Mine(keras.Sequential):
        def train_step(self, *arguments):
            raise AssertionError

    model = untrained(Mine([keras.Input((4,)), layers.Dense(3)]))
    with pytest.warns(UserWarning, match="`train_step` and `compute_loss` of .* are not used"):
        compiled(model, 256)


@pytest.mark.backend
def test_a_custom_loop_has_gradients_for_lambda_and_xi_and_leaks_nothing():
    model = untrained()
    loss = kpb.PacBayesLoss(model, 1000)
    if keras.backend.backend() == "jax":
        import jax

        others = [variable.value for variable in model.non_trainable_variables]

        def value(trainable):
            return loss(Y, model.stateless_call(trainable, others, X, training=True)[0])

        slopes = jax.jit(jax.grad(value))([v.value for v in model.trainable_variables])
    elif keras.backend.backend() == "torch":
        loss(Y, model(X, training=True)).backward()
        slopes = [variable.value.grad.numpy() for variable in model.trainable_variables]
        assert all(weight.value.grad is None for weight in model.network.weights)
    else:
        with tf.GradientTape() as tape:
            value = loss(Y, model(X, training=True))
        slopes = tape.gradient(value, model.trainable_variables)
    assert all(np.any(slope) for slope in slopes)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
