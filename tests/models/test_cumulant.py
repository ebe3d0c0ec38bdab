import dataclasses
import math

import keras
import numpy as np
import pytest
from keras import ops
from scipy import stats
from support import certify, compiled, linear, set_posterior_mean
from support_numpy import inverse_kl, noisy_signs

import keras_pacbayes as kpb
from keras_pacbayes import chernoff
from keras_pacbayes.callbacks import BoundMonitor
from keras_pacbayes.losses import Unbounded

N = 400
SQUARED = Unbounded("squared_error")
MEAN, SCALE = np.array([0.5, -0.25]), 0.1


def rows(seed=0, count=N):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(count, 2)).astype("float32")
    return x, (x @ [1.0, 0.0]).astype("float32")


def regressor(**options):
    model = linear([0.0, 0.0], SCALE, **options)
    set_posterior_mean(model.distributions[0], MEAN)
    return model


def by_chernoff(model, x, y, cumulant, **options):
    options = {"loss": SQUARED, "passes": 50, **options}
    if options.get("predictor") == "draw":
        del options["passes"]
    return certify(model, x, y, method="chernoff", cumulant=cumulant, **options)


def budget(c, events=1):
    divergence = c.terms["log_ratio"] if c.kl is None else c.kl
    return (divergence + math.log(events * c.n / c.delta_spent["pac_bayes"])) / (c.n - 1)


def rms_sigma(weights):
    return weights.squared_norm**0.5


def quadratic_psi(weights, lam):
    return lam * lam * weights.squared_norm / 2


# Each with the gap that it must give, from C and E||w||^2.
CUMULANTS = {
    "constant": (chernoff.SubGaussian(3.0), lambda c, _: math.sqrt(18 * c)),
    "per model": (chernoff.SubGaussian(rms_sigma), lambda c, norm: math.sqrt(2 * norm * c)),
    "gamma": (chernoff.SubGamma(2.0, 5.0), lambda c, _: math.sqrt(4 * c) + 5 * c),
    "moment": (chernoff.SecondMoment(2.0), lambda c, _: math.sqrt(4 * c)),
    "l2": (chernoff.L2(3.0), lambda c, norm: math.sqrt(24 * norm * c)),
    "gradient": (chernoff.InputGradient(3.0, 5.0), lambda c, _: math.sqrt(30 * c)),
    "custom": (chernoff.Custom(quadratic_psi), lambda c, norm: math.sqrt(2 * norm * c)),
    "limited": (chernoff.Custom(quadratic_psi, 0.01), lambda c, norm: 100 * c + norm / 200),
}


@pytest.mark.parametrize("name", CUMULANTS)
def test_each_assumption_for_gibbs_and_for_a_draw(name, tmp_path):
    (cumulant, gap), (x, y), model = CUMULANTS[name], rows(), regressor()
    c = by_chernoff(model, x, y, dataclasses.replace(cumulant, second_moment=2.0))
    risk = np.mean((x @ MEAN - y) ** 2 + SCALE**2 * (x**2).sum(axis=1))
    assert c.empirical_risk == pytest.approx(risk, rel=0.02)
    tail = 2.0 / (4 * c.terms["clip"])
    assert risk + tail < c.terms["risk_bound"] < risk + tail + 0.1
    norm = MEAN @ MEAN + 2 * SCALE**2
    assert c.bound == pytest.approx(c.terms["risk_bound"] + gap(budget(c), norm), rel=1e-5)
    assert sum(c.delta_spent.values()) == pytest.approx(0.05)
    assert any(cumulant.claim() in text for text in c.assumptions)
    assert "vacuous" not in str(c)

    drawn = by_chernoff(model, x, y, cumulant, predictor="draw")
    w = kpb.export(model, drawn).get_weights()[0][:, 0]
    expected = np.mean((x @ w - y) ** 2) + gap(budget(drawn), w @ w)
    assert drawn.bound == pytest.approx(expected, rel=1e-5)
    for each in (c, drawn):
        each.save(tmp_path / "c.json")
        assert kpb.verify(kpb.Certificate.load(tmp_path / "c.json"), model, x, y, loss=SQUARED)
        assert not kpb.verify(dataclasses.replace(each, bound=each.bound * 0.99))


def test_the_norm_counts_a_laplace_posteriors_variance():
    c = by_chernoff(regressor(distribution="laplace"), *rows(), chernoff.L2(1, second_moment=2))
    assert c.terms["variance_proxy"] == pytest.approx(4 * (MEAN @ MEAN + 4 * SCALE**2))


@pytest.mark.backend
def test_the_empirical_input_gradient():
    """The absolute error's gradient in the input is plus or minus the weights."""
    (x, y), model, loss = rows(), regressor(), Unbounded("absolute_error")
    cumulant = chernoff.EmpiricalInputGradient(3.0, sigma=0.5, largest=2.0, second_moment=1.0)
    drawn = by_chernoff(model, x, y, cumulant, predictor="draw", loss=loss)
    w, c = kpb.export(model, drawn).get_weights()[0][:, 0], budget(drawn, events=2)
    gap = math.sqrt(2 * 3 * c * (w @ w + math.sqrt(2 * 0.25 * c)))
    assert drawn.bound == pytest.approx(np.abs(x @ w - y).mean() + gap, rel=1e-5)

    gibbs = by_chernoff(model, x, y, cumulant, loss=loss)
    measured = gibbs.terms["variance_proxy"] / 3 - math.sqrt(0.5 * budget(gibbs, events=2))
    assert 0 < measured - (MEAN @ MEAN + 2 * SCALE**2) < 0.01
    assert gibbs.delta_spent["gradient_monte_carlo"] > 0
    with pytest.raises(kpb.CertificationError, match="Raise `largest`"):
        by_chernoff(model, x, y, dataclasses.replace(cumulant, largest=0.4), loss=loss)


def test_coverage_with_heavy_tailed_targets_and_an_overfitted_posterior():
    """The labels are pure noise, so no predictor's absolute error is below their own mean size."""
    generator, law, model = np.random.default_rng(0), stats.t(2.5), linear(np.zeros(60), 0.05)
    floor, loss, wrong_failures = law.expect(abs), Unbounded("absolute_error"), 0
    for trial in range(8):
        x, y = (
            generator.normal(size=(70, 60)).astype("float32"),
            law.rvs(70, random_state=generator),
        )
        w = np.linalg.solve(x.T @ x + 5 * np.eye(60), x.T @ y)
        set_posterior_mean(model.distributions[0], w)
        moment = chernoff.SecondMoment(law.var() + 2 * w @ w + 1)
        c = by_chernoff(model, x, y, moment, loss=loss, predictor=("gibbs", "draw")[trial % 2])
        assert c.bound > floor
        wrong_failures += c.empirical_risk + math.sqrt(2 * c.terms["square_risk"] * 3 / 70) < floor
    assert wrong_failures > stats.binom.ppf(0.99, 8, 0.05)


def test_the_0_1_loss_gets_langford_seeger():
    c = certify(linear([1.0], 0.5), *noisy_signs(500), method="chernoff")
    assert c.bound == pytest.approx(inverse_kl(c.terms["risk_bound"], budget(c)))
    assert kpb.verify(c)


@pytest.mark.parametrize("predictor", ["gibbs", "draw"])
def test_two_moments_need_no_assumption_and_win_on_a_wide_range(predictor):
    (x, y), model, loss = rows(count=8000), regressor(), kpb.losses.SquaredError(-5, 5)
    c = by_chernoff(model, x, y, None, loss=loss, predictor=predictor)
    true = np.sum((MEAN - [1, 0]) ** 2) + 2 * SCALE**2
    options = {"predictor": predictor, "passes": None if predictor == "draw" else 50}
    assert true < c.bound < certify(model, x, y, loss=loss, **options).bound
    assert not any("The user declares this" in text for text in c.assumptions)
    assert sum(c.delta_spent.values()) == pytest.approx(0.05)
    assert kpb.verify(c, model, x, y)


@pytest.mark.backend
def test_two_moments_from_first_principles():
    (x, y), model, loss = rows(), regressor(), kpb.losses.SquaredError(-5, 5)
    c = by_chernoff(model, x, y, None, loss=loss, predictor="draw")
    losses = (x @ kpb.export(model, c).get_weights()[0][:, 0] - y) ** 2 / 100
    log_ratio = c.terms["log_ratio"]
    price = log_ratio + math.log(2 * math.sqrt(N) / (0.05 / 3))
    moment = inverse_kl(np.mean(losses**2), price / N)
    gap = math.sqrt(2 * moment * (log_ratio + math.log(N / (0.1 / 3))) / (N - 1))
    assert c.bound == pytest.approx(100 * (losses.mean() + gap), rel=1e-5)


def test_a_measured_cumulant_gives_an_estimate_and_a_plot():
    x, _ = rows(count=5000)
    y = np.random.default_rng(1).normal(size=5000)
    loss, model = Unbounded(lambda y, out: 10 + y + 0 * out[:, 0]), regressor()
    found = chernoff.estimate(model, x, y, loss=loss, draws=2)
    complexity = (model.kl() + math.log(5000 / 0.05)) / 4999
    assert found.value == pytest.approx(10 + y.mean() + y.std() * math.sqrt(2 * complexity), 2e-4)
    assert "not a certificate" in str(found)
    cumulant = chernoff.estimate_cumulant(model.network, x, y, loss=loss)
    assert cumulant.rate(0.2) == pytest.approx(0.02, rel=0.06)
    assert cumulant.rate(9) == math.inf
    gaps, rates = kpb.diagnostics.plot_rate_functions({"a": cumulant}).axes[0].lines[0].get_data()
    np.testing.assert_allclose(rates, np.square(gaps) / 2, rtol=0.1)
    with pytest.raises(ValueError, match="gives no certificate"):
        by_chernoff(model, x, y, cumulant)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gamma", "l2", "per model", "custom", "empirical"])
@pytest.mark.parametrize("lam", [None, 0.1])
def test_the_objective_is_the_bound(name, lam):
    x, y = rows(count=64)
    model = linear(MEAN, 1e-6)
    c, norm = math.log(N / 0.05) / (N - 1), MEAN @ MEAN
    if name == "empirical":
        cumulant, c = chernoff.EmpiricalInputGradient(3.0, 0.5), math.log(2 * N / 0.05) / (N - 1)
        variance = 3 * (np.mean(4 * (x @ MEAN - y) ** 2) * norm + math.sqrt(0.5 * c))
        gap = math.sqrt(2 * variance * c)
    else:
        cumulant, gap = CUMULANTS[name][0], CUMULANTS[name][1](c, norm)
        variance = {"gamma": 2 / (1 - 5 * 0.1), "l2": 12 * norm}.get(name, norm)
    compiled(model, N, objective="chernoff", loss=SQUARED, cumulant=cumulant, chernoff_lambda=lam)
    expected = np.mean((x @ MEAN - y) ** 2) + (gap if lam is None else c / lam + lam * variance / 2)
    assert model.evaluate(x, y, batch_size=64, verbose=0) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["l2", "gradient"])
def test_training_finds_the_optimal_posterior_with_the_theorys_regulariser(name, tmp_path):
    """With loss 9 + x w, the risk is linear and both regularisers are multiples of w^2."""
    x, lam, n = np.ones((64, 1), "float32"), 0.5, 11
    cumulant = chernoff.L2(0.5) if name == "l2" else chernoff.EmpiricalInputGradient(2.0, 1.0)
    model = linear([0.0], 1.0)
    loss = kpb.PacBayesLoss(
        model, n, "chernoff", 64, loss=Unbounded(shifted), cumulant=cumulant, chernoff_lambda=lam
    )
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 400)), loss)
    monitor = BoundMonitor(tmp_path)
    history = model.fit(np.tile(x, (400, 1)), np.zeros(25_600), 64, callbacks=[monitor], verbose=0)
    # The optimal posterior is the prior times exp(-lam (n - 1) (w + lam w^2)).
    strength = lam * (n - 1)
    if name == "gradient":  # The margin for the measured gradient makes the KL dearer.
        strength /= 1 + lam**2 / math.sqrt(2 * (model.kl() + math.log(2 * n / 0.05)) / (n - 1))
    precision, posterior = 1 + 2 * lam * strength, model.distributions[0].posterior
    assert float(posterior.mean()[0]) == pytest.approx(-strength / precision, abs=0.03)
    assert float(posterior.variance()[0]) == pytest.approx(1 / precision, rel=0.1)
    assert history.history["certificate_estimate"] == history.history["loss"]
    assert len(kpb.diagnostics.plot_training(history).axes) == 2
    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").loss.cumulant == cumulant


@keras.saving.register_keras_serializable("tests")
def shifted(y, out):
    return 9 + out[:, 0]


MOMENT = chernoff.SecondMoment(2.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cumulant": None}, "no bound without an assumption"),
        ({"method": "kl"}, "no bound without an assumption"),
        ({"method": "kl", "loss": "zero_one"}, "needs `method"),
        ({"cumulant": chernoff.SubGaussian(1.0)}, "second_moment="),
        ({"cumulant": chernoff.EmpiricalInputGradient(1, 1, second_moment=1)}, "largest="),
        ({"cumulant": chernoff.SecondMoment(1e-3)}, "on these rows it is"),
        ({"cumulant": chernoff.Custom(lambda w, lam: -lam, second_moment=2)}, "never negative"),
        ({"cumulant": chernoff.Custom(lambda w, lam: math.nan, second_moment=2)}, "infinite"),
        ({"predictor": "vote"}, "has no bound for"),
        ({"loss": Unbounded(lambda y, out: out[:, 0])}, "not negative"),
        ({"loss": Unbounded(lambda y, out: ops.exp(99 * ops.abs(y)))}, "must be finite"),
        (
            {
                "loss": kpb.losses.OutsideTolerance(1.0),
                "cumulant": chernoff.EmpiricalInputGradient(1, 1, 1),
            },
            "has no gradient",
        ),
    ],
)
def test_bad_input(options, message):
    given = {"method": "chernoff", "loss": SQUARED, "cumulant": MOMENT, **options}
    with pytest.raises(ValueError, match=message):
        certify(regressor(), *rows(), **given)


def test_nothing_else_takes_an_unbounded_loss():
    model, (x, y) = regressor(), rows()
    for call in (
        lambda: kpb.holdout_bound(model, x, y, loss=SQUARED),
        lambda: kpb.estimate(model, x, y, loss=SQUARED),
        lambda: kpb.PacBayesLoss(model, N, loss=SQUARED),
    ):
        with pytest.raises(ValueError, match="no bound without an assumption"):
            call()
    with pytest.raises(ValueError, match="`sigma` must be"):
        chernoff.SubGaussian(-1)


@pytest.mark.backend
def test_a_psi_that_overflows_still_trains_and_certifies():
    cumulant = chernoff.Custom(lambda w, lam: (20 + w.squared_norm) * (ops.exp(lam) - 1 - lam))
    (x, y), model = rows(), regressor()
    compiled(model, N, objective="chernoff", loss=SQUARED, cumulant=cumulant).fit(x, y, verbose=0)
    c = by_chernoff(model, x, y, cumulant, predictor="draw")
    assert c.bound - c.empirical_risk == pytest.approx(math.sqrt(2 * 20.4 * budget(c)), rel=0.05)


@pytest.mark.parametrize(
    "cumulant",
    [
        chernoff.L2(0.25),
        chernoff.SubGaussian(rms_sigma),
        chernoff.Custom(quadratic_psi),
        chernoff.InputGradient(1.0, 290.0),
        chernoff.EmpiricalInputGradient(1.0, sigma=1e-6, largest=400.0),
    ],
    ids=lambda cumulant: type(cumulant).__name__,
)
def test_coverage_where_a_model_dependent_psi_is_exact(cumulant):
    """The loss 200 + x w has risk 200 and cumulant lambda^2 |w|^2 / 2, and the posterior chases
    the sample's mean input. Half the gap, which the published L2 bound gives, does not cover."""
    generator, model = np.random.default_rng(0), linear(np.zeros(200), 1.0)
    loss, cumulant = (
        Unbounded(lambda _, out: 200 + out[:, 0]),
        dataclasses.replace(cumulant, second_moment=41e3),
    )
    halved_failures = 0
    for predictor in ("draw", "draw", "draw", "draw", "gibbs"):
        x = generator.normal(size=(100, 200)).astype("float32")
        set_posterior_mean(
            model.distributions[0], -5 * x.mean(axis=0) / np.linalg.norm(x.mean(axis=0))
        )
        c = by_chernoff(model, x, np.zeros(100), cumulant, loss=loss, predictor=predictor)
        assert c.bound > 200
        halved_failures += (c.empirical_risk + c.bound) / 2 < 200
    assert halved_failures > stats.binom.ppf(0.99, 5, 0.05)
