"""The harness that every kind of layer goes through."""

import keras
import numpy as np
import pytest
import zoo
from support import (
    certify,
    compiled,
    monte_carlo,
    move_posterior,
    on_torch,
    run_shards,
    stacked_draws,
    untrained,
)
from support_numpy import blobs
from tensorflow_probability import distributions as tfd

import keras_pacbayes as kpb
from keras_pacbayes.backend import backend
from keras_pacbayes.backend.reference import run_draws, trace_usage
from keras_pacbayes.backend.tensors import to_tensors
from keras_pacbayes.data.arrays import Batch


def key(seed=0):
    return backend.new_key(np.random.default_rng(seed))


def with_weights(network, model, values):
    """Assigns values for `model`'s centres to the original network, the plain Keras way."""
    by_id = dict(zip(map(id, model.centres()), values, strict=True))
    network.set_weights([np.asarray(by_id.get(id(w), w)) for w in model.network.weights])
    return network


@pytest.mark.backend
@pytest.mark.slow
@pytest.mark.filterwarnings("error:Keras cannot rebuild")
@pytest.mark.parametrize("name", zoo.NAMES)
def test_layer(name, tmp_path):
    network, x, y = zoo.build(name)
    model = untrained(network, prior_scale=0.1)
    assert model.kl() == 0
    assert model.stochastic_size() == sum(np.prod(w.shape) for w in network.trainable_weights)
    np.testing.assert_allclose(model(x), network(x), atol=1e-5)

    owners = {id(v): each.layer_path for each in model.distributions for v in each.weights}
    before = [v.numpy() for v in model.trainable_variables]
    compiled(model, 100).fit(x, y, batch_size=len(x), epochs=2, verbose=0)
    for variable, old in zip(model.trainable_variables, before, strict=True):
        # Softmax is blind to the bias of an attention's keys, so that one gets no gradient.
        is_blind = owners.get(id(variable), "").endswith("/key") and "bias" in variable.name
        assert np.any(variable.numpy() != old) or is_blind

    move_posterior(model)
    by_tfp = sum(float(tfd.kl_divergence(e.posterior, e.prior)) for e in model.distributions)
    assert model.kl() == pytest.approx(by_tfp, rel=1e-7)
    for each in model.distributions:
        draws = np.concatenate([np.reshape(d, (4000, -1)) for d in each.sample(key(), 4000)[0]], 1)
        np.testing.assert_allclose(draws.var(axis=0), each.posterior.variance(), rtol=0.12)

    draws = stacked_draws(model, key(), 3)
    sharded = run_shards(model, draws, x, key())
    for k in range(3):
        plain = with_weights(network, model, [stacked[k] for _, stacked in draws])(x[k::3])
        np.testing.assert_allclose(np.asarray(sharded)[k::3], plain, atol=1e-4)

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.digest() == model.digest()
    np.testing.assert_allclose(loaded(x), model(x), atol=1e-6)
    assert certify(loaded, x, y).kl == model.kl()


@pytest.mark.backend
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "drawn_per_example"),
    [
        ("Dense", 2),
        ("nested", 3),
        ("Dense on sequences", 1),
        ("Conv1D", 1),
        ("reused", 1),
        ("tied", 1),
        ("subclassed", 0),
    ],
)
def test_certification_draws_have_the_law_of_weight_draws(name, drawn_per_example, monkeypatch):
    # TensorFlow would unroll a convolution once for each of the draws.
    monkeypatch.setattr(backend, "most_batched_convolutions", lambda: 0)
    network, x, _ = zoo.build(name)
    model = move_posterior(untrained(network, prior_scale=0.4))
    usage = trace_usage(model.network, x)
    if on_torch and name == "tied":  # It has a layer of the user's, whose branches no trace shows.
        drawn_per_example = 0
    assert len(usage.single_use) == drawn_per_example
    fast = monte_carlo(model, x)
    assert fast.per_example == (drawn_per_example == len(model.distributions))
    count, copies = 6000, np.repeat(x[None, :1], 6000, axis=0)
    found = fast.evaluator(Batch(copies[:, 0], None), np.random.default_rng(0), count=count).values
    draws = stacked_draws(model, key(), count)
    reference = np.asarray(run_draws(model.network, draws, to_tensors(copies), key()).outputs)[:, 0]
    spread = reference.std(axis=0)
    np.testing.assert_allclose(
        found.mean(axis=0) / spread, reference.mean(axis=0) / spread, atol=0.08
    )
    np.testing.assert_allclose(found.std(axis=0), spread, rtol=0.08)


@pytest.mark.backend
def test_prior_draws_are_shared_by_a_group_and_posterior_draws_of_dense_layers_are_not():
    network, x, _ = zoo.build("Dense")
    model = untrained(network)
    copies, noise = Batch(np.tile(x[0], (6, 1)), None), np.random.default_rng(0)
    prior, posterior = (
        monte_carlo(model, x, **options).evaluator(copies, noise, count=2).values
        for options in ({"prior_noise": 1.0, "whole_weights": True}, {})
    )
    assert len(np.unique(prior.round(4), axis=0)) == 2
    assert len(np.unique(posterior.round(4), axis=0)) == 6


@pytest.mark.parametrize("rows", [1, 3, 4, 9])
def test_each_shard_has_its_own_draw_at_any_batch_size(rows):
    outputs = np.asarray(untrained()(np.ones((rows, 4), "float32"), training=True))
    assert outputs.shape == (rows, 3)
    assert len(np.unique(outputs.round(4), axis=0)) == min(rows, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda **kw: kpb.layers.Dense(2, activation="tanh", **kw), (4,)),
        (lambda **kw: kpb.layers.Conv1D(2, 2, **kw), (4, 1)),
        (lambda **kw: kpb.layers.Conv2D(2, 2, **kw), (2, 2, 1)),
        (lambda **kw: kpb.layers.Conv3D(2, 1, **kw), (2, 2, 1, 1)),
        (lambda **kw: kpb.layers.Stochastic(keras.layers.GRU(2), **kw), (4, 1)),
    ],
)
def test_hand_built_layers(make, shape, tmp_path):
    layer = make(prior_scale=0.2, distribution="laplace")
    head = kpb.layers.Dense(3)
    network = keras.Sequential([keras.Input(shape), layer, keras.layers.Flatten(), head])
    x, y = blobs(20)
    x = x.reshape(-1, *shape)
    assert isinstance(layer.posterior.distribution, tfd.Laplace)
    np.testing.assert_allclose(layer.prior.distribution.scale, 0.2, rtol=1e-6)
    np.testing.assert_array_equal(network(x), network(x))
    assert not np.allclose(network(x, training=True), network(x, training=True))

    model = compiled(untrained(network), 20)
    model.fit(x, y, verbose=0)
    assert [each.family_name for each in model.distributions] == ["laplace", "normal"]
    assert model.kl() > 0
    assert float(layer.posterior.kl_divergence(layer.prior)) == 0
    model.save(tmp_path / "model.keras")
    assert certify(keras.saving.load_model(tmp_path / "model.keras"), x, y).kl == model.kl()


def test_a_layer_without_weights_cannot_be_wrapped():
    with pytest.raises(ValueError, match="no weight to make stochastic"):
        kpb.layers.Stochastic(keras.layers.Flatten())(np.ones((1, 2)))
