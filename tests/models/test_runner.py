"""Each way of drawing a training batch, against whole draws run one by one."""

import math

import keras
import numpy as np
import pytest
import zoo
from keras import layers, ops
from scipy import stats
from support import as_if_fitted, certify, compiled, mlp, move_posterior, untrained
from support_numpy import blobs

import keras_pacbayes as kpb
from keras_pacbayes.backend import backend
from keras_pacbayes.backend.tensors import to_numpy, to_tensors
from keras_pacbayes.models import rules
from keras_pacbayes.models.distribution import sample_together
from keras_pacbayes.models.rules import LOCAL, SHARDS, GaussianStep
from keras_pacbayes.models.runner import Runner


def key(seed=0):
    return backend.new_key(np.random.default_rng(seed))


def fastest(model, x, sampling=SHARDS, shards=4):
    return Runner.for_training(model.network, model.distributions, to_tensors(x), sampling, shards)


def slowest(model):
    return Runner(model.network, model.distributions)


def is_one_pass(runner):
    return rules.whole not in runner.rules


def outputs(runner, x, seed, shards=4):
    keys = backend.split_key(seed, len(runner.distributions))
    drawn, _ = runner.draw_posteriors(keys, shards)
    return runner.run_batch(drawn, x, seed).outputs, drawn


def with_gradient(model, function):
    """Compiles key -> (function's results, the first one's gradient in the posterior)."""
    variables = [v for each in model.distributions for v in each.trainable_variables]
    sizes = np.cumsum([math.prod(v.shape) for v in variables])[:-1].tolist()
    flat = ops.array(np.concatenate([v.numpy().ravel() for v in variables]))

    def at(values, seed):
        parts = zip(variables, ops.split(values, sizes), strict=True)
        with keras.StatelessScope([(v, ops.reshape(part, v.shape)) for v, part in parts]):
            return function(seed)

    return backend.compiled(
        lambda seed: (at(flat, seed), backend.gradient(lambda v: at(v, seed)[0], flat)), []
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.NAMES)
def test_one_pass_gives_the_outputs_of_a_pass_for_each_shard(name, monkeypatch):
    monkeypatch.setattr(rules, "_LARGEST_TOGETHER", 0)  # So that both draw the same noise.
    network, x, _ = zoo.build(name)
    model = move_posterior(untrained(network, prior_scale=0.3))
    runner, x = fastest(model, x, shards=3), to_tensors(x)
    if name in ("Dense", "Conv2D", "nested", "reused", "Dense on sequences", "Embedding"):
        assert is_one_pass(runner)
    if name in ("tied", "subclassed", "masked LSTM", "MultiHeadAttention"):
        assert not is_one_pass(runner)
    if is_one_pass(runner):
        fast, reference = (outputs(each, x, key(), 3)[0] for each in (runner, slowest(model)))
        np.testing.assert_allclose(fast, reference, atol=1e-4)


@pytest.mark.backend
@pytest.mark.parametrize(
    ("name", "dense"), [("reused", 1), ("Dense on sequences", 1), ("Dense", 2)]
)
def test_noise_moves_to_activations_only_where_a_weight_meets_a_row_once(name, dense):
    network, x, _ = zoo.build(name)
    assert fastest(untrained(network), x, LOCAL).rules.count(rules.local_noise) == dense


def test_a_layer_that_does_not_see_one_row_per_example_takes_the_reference_path(caplog):
    caplog.set_level("INFO", "keras_pacbayes")
    steps = keras.Input((5, 4))
    time_first = layers.Dense(3, name="by_step")(ops.transpose(steps, (1, 0, 2)))
    model = untrained(keras.Model(steps, time_first[0]))
    assert not is_one_pass(fastest(model, np.ones((2, 5, 4), "f4")))
    assert "a pass for each shard, because 'by_step' is not known to treat each row" in caplog.text


def test_each_layer_gets_its_fastest_rule_and_the_log_says_why_no_faster(caplog):
    caplog.set_level("INFO", "keras_pacbayes")
    body = [layers.Dense(64), layers.Dense(64, name="wide"), layers.LayerNormalization()]
    runner = fastest(untrained(mlp(*body)), blobs(4)[0])
    assert runner.rules == [rules.batched, rules.flipout, rules.by_shard, rules.batched]
    assert "'wide' uses Flipout, because whole weights are asked for." in caplog.messages
    assert "too small to gain from Flipout" in caplog.messages[-1]


@pytest.mark.backend
@pytest.mark.parametrize(
    ("stage", "options"),
    [(1, {"prior_scale": 0.2}), (2, {"prior_scale": 0.2}), (1, {}), (1, {"scale_per_unit": True})],
)
def test_the_handwritten_gradient_is_the_automatic_one(stage, options):
    model = as_if_fitted(untrained(mlp(layers.Dense(5)), **options))
    model = move_posterior(kpb.next_stage(model), seed=1) if stage == 2 else model

    def results(wrap):
        def function(seed):
            step = wrap(model.distributions[0])
            (kernels, biases), log_ratios = step.sample(seed, 3)
            value = ops.sum(ops.sin(kernels)) + ops.sum(biases**2) + 0.3 * step.kl()
            return value, log_ratios, [(*each,) for each in step.moments()]

        return keras.tree.flatten(with_gradient(model, function)(key()))

    for found, expected in zip(results(GaussianStep), results(lambda each: each), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.backend
def test_layers_that_are_drawn_together_have_the_draws_kl_and_gradient_of_each_alone():
    network = mlp(layers.Dense(5, name="fixed"), layers.LayerNormalization())
    model = move_posterior(untrained(network, prior_scale={"fixed": 0.2}))
    group = model.distributions
    assert [each.learns_scale for each in group] == [False, False, True]

    def together(seed):
        draws, log_ratios, kl = sample_together(group, seed, 3)
        flat = ops.hstack([ops.reshape(weight, (3, -1)) for own in draws for weight in own])
        return ops.sum(ops.sin(flat)) + 0.3 * kl, flat, log_ratios

    def alone(seed):
        pairs = [each.mean_and_variance(ops) for each in group]
        mean, variance = (ops.concatenate(list(parts)) for parts in zip(*pairs, strict=True))
        flat = mean + ops.sqrt(variance) * backend.normal(seed, (3, model.stochastic_size()))
        return ops.sum(ops.sin(flat)) + 0.3 * sum(each.kl() for each in group), flat

    (value, flat, log_ratios), slope = to_numpy(with_gradient(model, together)(key()))
    expected = keras.tree.flatten(to_numpy(with_gradient(model, alone)(key())))
    for found, wanted in zip((value, flat, slope), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-3)
    parts = np.split(flat.astype("f8"), np.cumsum([each.size for each in group])[:-1], axis=1)
    pairs = zip(group, parts, strict=True)
    by_tfp = sum(each.prior.log_prob(w) - each.posterior.log_prob(w) for each, w in pairs)
    np.testing.assert_allclose(log_ratios, by_tfp, atol=1e-2)


@pytest.mark.backend
def test_flipped_draws_have_the_log_ratio_that_tfp_gives():
    each = move_posterior(untrained(prior_scale=0.2)).distributions[0]
    flipped, log_ratios = GaussianStep(each).sample_flipped(key(), 5)
    mean, change, before, after, (biases,) = to_numpy(flipped)
    kernels = mean + change * before[:, :, None] * after[:, None]
    draws = np.concatenate([kernels.reshape(5, -1), biases], axis=1).astype(np.float64)
    expected = each.prior.log_prob(draws) - each.posterior.log_prob(draws)
    np.testing.assert_allclose(log_ratios, expected, atol=1e-3)
    assert len(np.unique(kernels.round(5), axis=0)) > 3


@pytest.mark.backend
@pytest.mark.slow
@pytest.mark.parametrize(("sampling", "shared"), [(SHARDS, False), (LOCAL, False), (SHARDS, True)])
def test_wide_dense_layers_have_the_outputs_and_gradients_of_whole_draws(
    sampling, shared, monkeypatch
):
    monkeypatch.setattr(rules, "_SMALLEST_FLIPPED", 1)
    network = mlp(layers.Dense(5, "tanh"))
    model = move_posterior(untrained(network, prior_scale=0.4, scale_per_unit=shared))
    x = blobs(4)[0] / 2

    def sampled(runner, first_seed):
        def function(seed):
            found = outputs(runner, ops.array(x), seed)[0]
            return ops.sum(ops.sin(found)), found

        run = with_gradient(model, function)
        results = [to_numpy(run(key(first_seed + i))) for i in range(1500)]
        return np.array([r[0][1].ravel() for r in results]), np.array([r[1] for r in results])

    found, gradients = sampled(fastest(model, x, sampling), 0)
    expected, expected_gradients = sampled(slowest(model), 10**6)
    assert stats.ks_2samp(found, expected).pvalue.min() > 1e-4
    assert stats.ttest_ind(gradients, expected_gradients, equal_var=False).pvalue.min() > 1e-4
    assert stats.ttest_1samp(gradients, 0).pvalue.min() < 1e-20


@pytest.mark.backend
@pytest.mark.slow
def test_local_sampling_gives_each_row_a_draw_and_survives_rows_of_zeros(tmp_path):
    network = mlp(layers.Dense(5, use_bias=False))
    model = compiled(untrained(network), 100, sampling="local")
    assert len(np.unique(np.asarray(model(np.ones((9, 4), "f4"), training=True)), axis=0)) == 9
    model.fit(np.zeros((8, 4)), np.zeros(8), verbose=0)
    assert 0 < model.kl() < 10
    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").sampling == LOCAL


@pytest.mark.backend
def test_algorithm1_keeps_the_gradient_of_its_log_ratios():
    model = move_posterior(untrained(prior_scale=0.3))
    compiled(model, 100, objective="algorithm1", sampling="local")
    x, runner = ops.array(blobs(4)[0]), fastest(model, blobs(4)[0], model.sampling)

    def log_ratio(seed):
        return (ops.sum(outputs(runner, x, seed)[1].log_ratios),)

    assert np.all(np.asarray(with_gradient(model, log_ratio)(key())[1]) != 0)


@pytest.mark.backend
@pytest.mark.slow
@pytest.mark.parametrize(("policy", "jit"), [("float32", True), ("mixed_bfloat16", "auto")])
def test_convolutions_and_wide_layers_learn_with_xla_and_mixed_precision(policy, jit):
    keras.config.set_dtype_policy(policy)
    body = [
        layers.Reshape((4, 1)),
        layers.Conv1D(24, 2),
        layers.Flatten(),
        layers.Dense(64, "relu"),
    ]
    model = compiled(untrained(mlp(*body), prior_scale=0.03), 10**5, jit_compile=jit)
    model.fit(*blobs(300), batch_size=50, epochs=6, verbose=0)
    assert certify(model, *blobs(300)).empirical_risk < 0.15


@pytest.mark.backend
def test_large_normal_tensors_are_standard_and_uncorrelated():
    values = np.asarray(backend.normal(key(), (3, 66667)), np.float64).ravel()
    assert stats.kstest(values, "norm").pvalue > 0.01
    halves = values[:100000], values[100001:]
    for power in (1, 2):
        assert abs(np.corrcoef(*(half**power for half in halves))[0, 1]) < 0.012
