import keras
import numpy as np
import pytest
from keras import layers, ops
from support import certify, compiled, mlp, move_posterior, run_shards, stacked_draws
from support_numpy import blobs

import keras_pacbayes as kpb
from keras_pacbayes.backend import backend, keras_private, reference
from keras_pacbayes.models.digests import weights_digest

X = np.random.default_rng(0).normal(size=(120, 5, 8)).astype("float32")
Y = (X[:, :, 0].sum(axis=1) > 0).astype(int)


def around(middle, trains_head=False):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((5, 8))
    pooled = layers.GlobalAveragePooling1D()(layers.Reshape((5, -1))(middle(tokens)))
    return keras.Model(tokens, layers.Dense(2, name="head", trainable=trains_head)(pooled))


def attention(trains_head=False):
    return around(lambda x: layers.MultiHeadAttention(2, 6, name="attention")(x, x), trains_head)


def adapted(network=None, **options):
    return kpb.add_lora(network or attention(), prior_source="pretrained", **options)


@pytest.mark.slow
def test_defaults_adapt_query_and_value_and_share_everything_else():
    base = attention()
    model, before = adapted(base), base.get_weights()
    assert [each.layer_path for each in model.distributions] == [
        "lora.attention.query",
        "lora.attention.value",
    ]
    assert model.stochastic_size() == 2 * 4 * (8 + 12)
    assert set(map(id, base.weights)) <= set(map(id, model.non_trainable_weights))
    assert model.kl() == 0
    np.testing.assert_allclose(model(X), base(X), atol=1e-6)
    compiled(model, 10**6, shards=8).fit(X, Y, epochs=15, batch_size=60, verbose=0)
    assert certify(model, X, Y).empirical_risk < np.mean(np.argmax(base(X), -1) != Y) - 0.1
    for old, new in zip(before, base.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


@pytest.mark.filterwarnings("ignore:The posterior has not learnt")
def test_new_adapters_learn_their_scales_and_pay_for_them():
    model = compiled(adapted(), len(Y))
    before = [each.prior_scale for each in model.distributions]
    model.fit(X, Y, epochs=8, verbose=0)
    after = [each.prior_scale for each in model.distributions]
    assert after != before
    assert certify(model, X, Y).terms["log_priors"] == pytest.approx(2 * np.log(256))
    assert certify(adapted(prior_scale=0.1), X, Y).terms["log_priors"] == 0


def time_major(x):
    return ops.swapaxes(layers.Dense(6, name="query")(ops.swapaxes(x, 0, 1)), 0, 1)


def reused(x):
    layer = layers.Dense(8, "tanh", name="query")
    return layer(layer(x))


MIDDLES = {
    "dense": (lambda x: layers.Dense(6, "relu", name="query")(x), True),
    "reused": (reused, True),
    "heads first": (
        lambda x: layers.EinsumDense("btd,ndh->btnh", (5, 2, 3), name="query")(x),
        True,
    ),
    "two summed axes": (
        lambda x: layers.EinsumDense("abcd,cde->abe", (5, 6), "tanh", "e", name="query")(
            layers.Reshape((5, 2, 4))(x)
        ),
        True,
    ),
    "time major": (time_major, False),
}


@pytest.mark.backend
@pytest.mark.parametrize("name", MIDDLES)
def test_draws_equal_merged_kernels(name):
    middle, merges = MIDDLES[name]
    model = move_posterior(adapted(around(middle, trains_head=True), rank=2, prior_scale=0.05))
    assert model.network.settings["merges_draws"] == merges
    key = backend.new_key(np.random.default_rng(0))
    draws = stacked_draws(model, key, 3)
    found = run_shards(model, draws, X[:7], key)
    for number in range(3):
        kernels = model.network.merged([(weight, values[number]) for weight, values in draws])
        expected = reference.run_with(model.network.base, kernels, X[number:7:3]).outputs
        np.testing.assert_allclose(found[number::3], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["dense", "heads first", "two summed axes"])
def test_int8_kernels_merge_as_their_floats_would(name):
    exact, base = (around(MIDDLES[name][0], trains_head=True) for _ in range(2))
    base.quantize("int8")
    assert kpb.holdout_bound(adapted(base), X, Y).digests["network"] == weights_digest(base)
    expected, found = (
        move_posterior(adapted(each, prior_scale=0.2, seed=0), size=1)(X) for each in (exact, base)
    )
    change = np.std(np.asarray(expected) - np.asarray(exact(X)))
    assert np.std(np.asarray(found) - np.asarray(expected)) < 0.05 * change


def test_only_a_new_head_trains_whole():
    def paths(base, **options):
        return [each.layer_path for each in adapted(base, **options).distributions]

    base = attention(trains_head=True)
    assert paths(base) == ["lora.attention.query", "lora.attention.value", "head.head"]
    assert paths(base, layers=["query", "head"]) == ["lora.attention.query", "lora.head"]
    assert certify(adapted(base), X, Y).terms["log_priors"] == pytest.approx(3 * np.log(256))
    base.get_layer("head").bias.assign([0.1, -0.1])
    assert paths(base) == ["lora.attention.query", "lora.attention.value"]


def test_a_learnt_prior_keeps_the_trained_head():
    first = move_posterior(adapted(attention(trains_head=True)))
    second = kpb.add_lora(first, prior_data=(X[:20], Y[:20]))
    np.testing.assert_allclose(second(X), first(X), atol=1e-5)
    assert second.kl() == 0


def test_the_frozen_layers_run_once_for_all_shards():
    model, rows = compiled(adapted(), 120, shards=8), []

    def counting(call, inputs, **options):
        rows.append(inputs.shape[0])
        return call(inputs, **options)

    with keras_private.intercept([(model.network.base.get_layer("head"), counting)]):
        model(X[:16], training=True)
    assert rows == [16]


def test_a_certified_draw_merges_with_an_update_of_the_adapters_rank():
    base = attention()
    model = move_posterior(adapted(base, rank=2))
    c = certify(model, X, Y, predictor="draw")
    shipped = kpb.export(model, c)
    assert [type(layer) for layer in shipped.layers] == [type(layer) for layer in base.layers]
    updates = [
        new - old for new, old in zip(shipped.get_weights(), base.get_weights(), strict=True)
    ]
    ranks = [np.linalg.matrix_rank(u.reshape(8, -1), 1e-5) for u in updates if u.any()]
    assert ranks == [2, 2]
    assert np.mean(np.argmax(shipped(X), -1) != Y) == pytest.approx(c.empirical_risk)
    assert kpb.verify(c, shipped, X, Y)


@pytest.mark.backend
@pytest.mark.slow
def test_adapters_prior_and_record_survive_saving(tmp_path):
    model = compiled(adapted(prior_data=(X[:20], Y[:20]), prior_candidates=3), 100)
    model.fit(X[20:], Y[20:], verbose=0)
    kpb.save_adapters(model, tmp_path / "adapters.npz")
    model.save(tmp_path / "whole.keras")
    expected = certify(model, X[20:], Y[20:])
    for loaded in (
        compiled(kpb.load_adapters(attention(), tmp_path / "adapters.npz"), 100),
        keras.saving.load_model(tmp_path / "whole.keras"),
    ):
        assert loaded.loss.lam == model.loss.lam
        assert certify(loaded, X[20:], Y[20:]) == expected
        with pytest.raises(kpb.CertificationError, match="the prior saw"):
            certify(loaded, X, Y)

    other = attention()
    other.get_layer("head").bias.assign([0, 1e-6])
    with pytest.raises(kpb.CertificationError, match="another base model"):
        kpb.load_adapters(other, tmp_path / "adapters.npz")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "adapters.npz").read_bytes()[:900])
    with pytest.raises(ValueError, match="cut short"):
        kpb.load_adapters(attention(), tmp_path / "cut.npz")


@pytest.mark.slow
def test_trained_adapters_become_a_prior_that_remembers_all_its_rows():
    first = compiled(adapted(), 60)
    first.fit(X[:60], Y[:60], verbose=0)
    with pytest.raises(kpb.CertificationError, match="`prior_data`"):
        kpb.add_lora(first)
    second = kpb.add_lora(first, prior_data=(X[:10], Y[:10]))
    assert second.kl() == 0 < first.kl()
    np.testing.assert_allclose(second(X), first(X), atol=1e-6)
    with pytest.raises(kpb.CertificationError, match="the prior saw"):
        certify(second, X[30:], Y[30:])
    assert certify(second, X[60:], Y[60:]).prior == "pretrained, then learnt on 60 rows"


def test_a_base_that_changes_is_noticed():
    base = attention()
    model = adapted(base)
    base.get_layer("head").bias.assign([0, 1])
    with pytest.raises(kpb.CertificationError, match="head/bias"):
        certify(model, X, Y)
    with pytest.raises(kpb.CertificationError, match="changed after"):
        kpb.add_lora(model, prior_data=(X, Y))


@pytest.mark.backend
def test_dropout_acts_in_training_only():
    model = move_posterior(adapted(mlp(), layers="head", dropout=0.5, prior_scale=0.1))
    x = np.repeat(blobs(1)[0], 8, axis=0)
    assert len(np.unique(np.asarray(model(x)).round(5), axis=0)) == 1
    model.shards = 1
    assert len(np.unique(np.asarray(model(x, training=True)).round(5), axis=0)) > 1


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (mlp, {}, "no query or value projection.*'head'"),
        (attention, {"rank": 0}, "`rank`"),
        (attention, {"dropout": 1}, "`dropout`"),
        (attention, {"layers": layers.Reshape}, "none among"),
        (attention, {"prior_source": None}, "Say what the network has seen"),
        (
            lambda: around(layers.EinsumDense("btd,tde->bte", (5, 3), name="value")),
            {},
            "not a matrix product",
        ),
    ],
)
def test_bad_input(network, options, message):
    with pytest.raises(ValueError, match=message):
        kpb.add_lora(network(), **{"prior_source": "pretrained", **options})


class Tied(keras.Layer):
    def build(self, shape):
        self.query = layers.Dense(3, name="query")
        self.query.build(shape)

    def call(self, x):
        return ops.matmul(self.query(x), ops.transpose(self.query.kernel))


def test_a_kernel_that_is_also_used_elsewhere_is_refused():
    with pytest.raises(kpb.CertificationError, match="outside its layer"):
        adapted(around(Tied()))


def test_another_alpha_or_activation_is_another_model(tmp_path):
    model, other = adapted(), adapted(alpha=1)
    model.save_weights(tmp_path / "model.weights.h5")
    other.load_weights(tmp_path / "model.weights.h5")
    assert not kpb.verify(certify(model, X, Y), other)
    kpb.save_adapters(adapted(around(layers.Dense(6, "relu", name="query"))), tmp_path / "a.npz")
    base = around(layers.Dense(6, "tanh", name="query"))
    with pytest.raises(kpb.CertificationError, match="another base model"):
        kpb.load_adapters(base, tmp_path / "a.npz")


def test_adapters_on_an_untrained_base_can_become_a_prior():
    first = kpb.add_lora(attention(), prior_source="untrained")
    with pytest.raises(ValueError, match="are kept"):
        kpb.add_lora(first, rank=16, prior_data=(X[:60], Y[:60]))
    second = kpb.add_lora(first, prior_data=(X[:60], Y[:60]))
    assert certify(second, X[60:], Y[60:]).prior == "learnt on 60 rows"
