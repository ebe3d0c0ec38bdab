"""Variational inference, and the distribution that a posterior predicts."""

import keras
import numpy as np
import pytest
from scipy import special, stats
from support import certify, mlp, move_posterior, tensorflow_only, untrained
from support_numpy import blobs
from tensorflow_probability import distributions as tfd

import keras_pacbayes as kpb
from keras_pacbayes.callbacks import BoundMonitor
from keras_pacbayes.models import predictive

pytestmark = pytest.mark.filterwarnings("ignore:The posterior has not learnt")

X, CLASSES = blobs(64)
NUMBERS, COUNTS = X[:, 0] / 4, np.arange(64) % 5


def scale(raw):
    return np.logaddexp(0, raw) + 1e-6


# The number of outputs, the targets, and SciPy's log probabilities of those.
CASES = {
    "normal": (2, NUMBERS, lambda o, y: stats.norm(o[..., 0], scale(o[..., 1])).logpdf(y)),
    "normal, two targets": (
        4,
        X[:, :2] / 4,
        lambda o, y: stats.norm(o[..., :2], scale(o[..., 2:])).logpdf(y).sum(-1),
    ),
    "student_t": (2, NUMBERS, lambda o, y: stats.t(4, o[..., 0], scale(o[..., 1])).logpdf(y)),
    "student_t, learnt tails": (
        3,
        NUMBERS[:, None],
        lambda o, y: stats.t(2.01 + scale(o[..., 2]), o[..., 0], scale(o[..., 1])).logpdf(y[:, 0]),
    ),
    "poisson": (1, COUNTS, lambda o, y: stats.poisson(np.exp(o[..., 0])).logpmf(y)),
    "bernoulli": (
        2,
        X[:, :2] > 0,
        lambda o, y: stats.bernoulli(special.expit(o)).logpmf(y).sum(-1),
    ),
    "categorical": (3, CLASSES, lambda o, y: special.log_softmax(o, -1)[..., np.arange(64), y]),
}


def by_hand(outputs, **options):
    return keras.Sequential([keras.Input((4,)), kpb.layers.Dense(outputs, **options)])


def with_elbo(model, likelihood, n=64, optimizer="adam"):
    model.compile(optimizer, kpb.PacBayesLoss(model, n, "elbo", likelihood=likelihood))
    return model


@pytest.mark.backend
@pytest.mark.parametrize("case", CASES)
def test_the_loss_is_the_negative_log_likelihood_plus_the_kl_over_n(case):
    outputs, y, log_prob = CASES[case]
    model = move_posterior(untrained(mlp(classes=outputs), prior_scale=0.1))
    loss = kpb.PacBayesLoss(model, 500, "elbo", likelihood=case.partition(",")[0])
    drawn = model(X / 4, training=True)
    expected = model.kl() / 500 - log_prob(np.asarray(drawn, float), y).mean()
    assert float(loss(y, drawn)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_the_predicted_distribution_is_the_mixture_of_the_draws(case):
    outputs, y, log_prob = CASES[case]
    model = move_posterior(untrained(mlp(classes=outputs), prior_scale=0.1))
    found = kpb.predict_distribution(model, X / 4, 5, likelihood=case.partition(",")[0], seed=1)
    draws = kpb.sample_predictions(model, X / 4, 5, seed=1).astype(float)
    expected = special.logsumexp(log_prob(draws, y), axis=0) - np.log(5)
    np.testing.assert_allclose(found.log_prob(y), expected, rtol=1e-4)
    y = y.reshape(64, *found.distribution.event_shape).astype(float)
    np.testing.assert_allclose(found.distribution.log_prob(y), expected, rtol=1e-4)


def test_a_sequence_counts_each_unmasked_position():
    body = [kpb.layers.Embedding(5, 3, mask_zero=True), kpb.layers.Dense(2)]
    net = keras.Sequential([keras.Input((3,), dtype="int32"), *body])
    tokens, y = np.array([[1, 2, 0], [3, 4, 1]], "int32"), np.array([[0, 1, 1], [1, 0, 1]])
    loss = kpb.PacBayesLoss(net, 10**9, "elbo", likelihood="categorical")
    drawn = net(tokens, training=True)
    logs = np.take_along_axis(special.log_softmax(np.asarray(drawn), -1), y[..., None], -1)[..., 0]
    assert float(loss(y, drawn)) == pytest.approx(-logs[tokens > 0].sum() / 2, rel=1e-4)


@tensorflow_only
@pytest.mark.parametrize("convert", [False, True])
def test_it_recovers_bayesian_linear_regression(convert):
    """The columns are orthogonal, so that the exact posterior is a mean-field one."""
    generator, noise, prior = np.random.default_rng(0), 0.5, 0.4
    x = np.linalg.qr(generator.normal(size=(32, 4)))[0] * [1, 2, 4, 8]
    y = x @ [0.5, -0.5, 0.2, 0.0] + noise * generator.normal(size=32)
    variance = 1 / (np.sum(x * x, axis=0) / noise**2 + 1 / prior**2)
    mean = variance * (x.T @ y) / noise**2

    plain = {"use_bias": False, "kernel_initializer": "zeros"}
    model = by_hand(1, prior_scale=prior, **plain)
    if convert:
        network = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, **plain)])
        model = untrained(network, prior_scale=prior)
    with_elbo(model, lambda outputs: tfd.Normal(outputs, noise), n=32)
    model.fit(np.tile(x, (4000, 1)), np.tile(y, 4000), batch_size=32, verbose=0)
    posterior = (model.distributions[0] if convert else model.layers[0]).posterior
    np.testing.assert_allclose((posterior.mean() - mean) / np.sqrt(variance), 0, atol=0.15)
    np.testing.assert_allclose(posterior.stddev(), np.sqrt(variance), rtol=0.1)

    new = generator.normal(size=(5, 4))
    found = kpb.predict_distribution(model, new, draws=1000, seed=0)
    exact = stats.norm(new @ mean, np.sqrt(new**2 @ variance + noise**2))
    np.testing.assert_allclose(found.mean[:, 0], exact.mean(), atol=0.08)
    np.testing.assert_allclose(found.aleatoric, noise**2, rtol=1e-5)
    np.testing.assert_allclose(found.epistemic[:, 0], new**2 @ variance, rtol=0.25)
    np.testing.assert_allclose(np.squeeze(found.interval(0.9)), exact.interval(0.9), atol=0.12)
    np.testing.assert_allclose(found.log_prob(np.zeros(5)), exact.logpdf(0), atol=0.15)


def test_classes_have_entropies_and_need_no_elbo():
    model = move_posterior(untrained())
    model.compile("adam", kpb.PacBayesLoss(model, 64))
    each = special.softmax(kpb.sample_predictions(model, X, 6, seed=0).astype(float), axis=-1)
    found = kpb.predict_distribution(model, X, 6, seed=0)
    np.testing.assert_allclose(found.mean, each.mean(0), atol=1e-6)
    np.testing.assert_allclose(found.aleatoric, stats.entropy(each, axis=-1).mean(0), atol=1e-6)
    whole = stats.entropy(each.mean(0), axis=-1)
    np.testing.assert_allclose(found.aleatoric + found.epistemic, whole, atol=1e-6)
    with pytest.raises(ValueError, match="Classes have no interval"):
        found.interval()


def test_an_interval_of_counts_has_whole_ends():
    net = by_hand(1, prior_scale=1e-6)
    exact = stats.poisson(np.exp(net.predict(X / 2, verbose=0)[:, 0]))
    found = kpb.predict_distribution(net, X / 2, 2, likelihood="poisson", seed=0)
    np.testing.assert_array_equal(found.interval(0.8), exact.interval(0.8))


def test_outputs_that_are_too_many_to_keep_give_the_same_results(monkeypatch):
    model = move_posterior(untrained(mlp(classes=2)))

    def results():
        found = kpb.predict_distribution(model, X, 4, likelihood="normal", seed=0)
        uncertainty = (found.aleatoric + found.epistemic, found.distribution.variance())
        return found, [found.mean, *uncertainty, *found.interval(), found.log_prob(NUMBERS)]

    _, kept = results()
    monkeypatch.setattr(predictive, "_MOST_OUTPUTS", 100)
    found, streamed = results()
    np.testing.assert_allclose(streamed, kept, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(kept[1], kept[2], rtol=1e-6)
    move_posterior(model, seed=1)
    with pytest.raises(ValueError, match="has changed"):
        found.interval()


def test_what_the_outputs_mean_is_known_or_asked():
    net = by_hand(1)
    with pytest.raises(ValueError, match="Pass `likelihood=`"):
        kpb.predict_distribution(net, X)
    net.compile("adam", kpb.PacBayesLoss(net, 64, loss=kpb.losses.SquaredError(-5, 5)))
    found = kpb.predict_distribution(net, X, 3, seed=0)
    draws = kpb.sample_predictions(net, X, 3, seed=0)[..., 0]
    np.testing.assert_allclose(found.epistemic, draws.var(axis=0), rtol=1e-4)
    with pytest.raises(ValueError, match="says nothing of the noise"):
        found.interval()
    with pytest.raises(ValueError, match="the model has 1 outputs"):
        kpb.predict_distribution(net, X, likelihood="normal")
    labels = kpb.predict_distribution(by_hand(3, activation="sigmoid"), X, 2)
    assert labels.aleatoric.shape == (64, 3)


@pytest.mark.backend
@pytest.mark.slow
def test_it_is_watched_saved_certified_and_exported(tmp_path):
    x = np.random.default_rng(0).normal(size=(600, 4)).astype("float32")
    y = np.tanh(x[:, 0]) + 0.1 * x[:, 1]
    net = with_elbo(by_hand(2), "normal", 500)
    options = {"callbacks": [BoundMonitor(tmp_path)], "validation_data": (x[500:], y[500:])}
    logs = net.fit(x[:500], y[:500], epochs=30, verbose=0, **options).history
    assert logs["val_loss"][-1] == pytest.approx(
        logs["val_nll"][-1] + logs["kl"][-1] / 500, abs=0.1
    )
    assert logs["nll"][-1] < 0.3
    assert "error" not in logs

    net.save(tmp_path / "net.keras")
    loaded = keras.saving.load_model(tmp_path / "net.keras", compile=False)
    ours, theirs = (kpb.predict_distribution(each, x, 4, seed=0) for each in (net, loaded))
    np.testing.assert_allclose(ours.log_prob(y), theirs.log_prob(y))

    loss = kpb.losses.SquaredError(-2, 2)
    certificate = certify(loaded, x[:500], y[:500], loss=loss, predictor="draw")
    assert "taking the mean that it outputs as its prediction" in str(certificate).splitlines()[0]
    exported = kpb.export(loaded, certificate)
    errors = np.square(exported.predict(x[:500], verbose=0)[:, 0] - y[:500])
    assert errors.mean() == pytest.approx(certificate.empirical_risk, rel=1e-4)
    assert kpb.verify(certificate, exported, x[:500], y[:500])


@tensorflow_only
def test_a_model_with_a_lambda_for_its_likelihood_loads_and_asks_for_it(tmp_path):
    net = with_elbo(by_hand(1), lambda outputs: tfd.Laplace(outputs, 1.0))
    net.save(tmp_path / "net.keras")
    loaded = keras.saving.load_model(tmp_path / "net.keras")
    with pytest.raises(ValueError, match="Compile the model again"):
        loaded.fit(X, NUMBERS, verbose=0)
    with pytest.raises(ValueError, match="Pass `likelihood=`"):
        kpb.predict_distribution(loaded, X)


@pytest.mark.parametrize(
    ("outputs", "likelihood", "y", "message"),
    [
        (1, "normal", NUMBERS, "needs 2 outputs"),
        (1, "poisson", NUMBERS, "is for counts"),
        (1, "bernoulli", CLASSES, "labels that are 0 or 1"),
        (2, "categorical", CLASSES, "has 2 classes"),
        (1, "gaussian", NUMBERS, "must be one of"),
        (1, None, NUMBERS, "go together"),
        (1, lambda outputs: outputs, NUMBERS, "must return a TFP distribution"),
        (2, lambda outputs: tfd.Normal(outputs, 1.0), NUMBERS, "Pass one target for each"),
    ],
)
def test_a_likelihood_that_does_not_fit_is_named_before_training(outputs, likelihood, y, message):
    with pytest.raises(ValueError, match=message):
        with_elbo(by_hand(outputs), likelihood).fit(X, y, verbose=0)
