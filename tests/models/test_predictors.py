import json
import math

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops
from scipy import stats
from support import (
    certify,
    compiled,
    linear,
    mlp,
    move_posterior,
    set_posterior_mean,
    tensorflow_only,
    untrained,
)
from support_numpy import blobs, inverse_kl, noisy_signs, row_risks, run_python

import keras_pacbayes as kpb
from keras_pacbayes._files import digest
from keras_pacbayes.models.predictors import exact_draw


def errors(network, x, y):
    return np.mean(np.asarray(network(x)).argmax(-1) != y)


@pytest.mark.parametrize(
    "options", [{}, {"distribution": "laplace"}, {"prior_scale_grid": [0.05, 0.1, 0.2]}]
)
def test_a_draw_from_first_principles(options):
    (x, y), model = blobs(), untrained(prior_scale=0.1, prior_candidates=3, **options)
    move_posterior(model, 0.8)
    c = certify(model, x, y, predictor="draw")
    shipped, layer = kpb.export(model, c), model.distributions[0]
    weights = np.concatenate([w.ravel() for w in shipped.get_weights()]).astype(np.float64)
    log_ratio = float(layer.posterior.log_prob(weights) - layer.prior.log_prob(weights))
    assert c.terms["log_ratio"] == pytest.approx(log_ratio, abs=1e-3)
    assert c.empirical_risk == pytest.approx(errors(shipped, x, y))
    priors = 9 if "prior_scale_grid" in options else 3
    budget = (log_ratio + math.log(priors * 2 * math.sqrt(200) / 0.05)) / 200
    assert c.bound == pytest.approx(inverse_kl(c.empirical_risk, budget), rel=1e-4)
    assert certify(model, x, y, predictor="draw") == c
    assert certify(model, x, y, predictor="draw", seed=1).digests != c.digests
    assert kpb.verify(c, model, x, y)


@pytest.mark.parametrize(("name", "law"), [("normal", stats.norm), ("laplace", stats.laplace)])
def test_exact_draws_follow_the_posterior(name, law):
    model = linear(np.full(3000, 2.0), 0.5, distribution=name)
    first, second = (exact_draw(model, 7, number).values[0].ravel() for number in range(2))
    assert stats.kstest(first, law(2, 0.5).cdf).pvalue > 1e-3
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06


@pytest.mark.backend
def test_a_seed_keeps_its_draw_so_that_stored_certificates_export():
    assert digest(exact_draw(linear(np.zeros(5), 1.0), 7, 1).values)[:16] == "1aef715ad331eacf"


def test_coverage_of_a_draw():
    generator, model = np.random.default_rng(0), linear(np.zeros(40), 1.0)
    failures = wrong_failures = 0
    for _ in range(15):
        x = generator.normal(size=(80, 40)).astype("float32")
        y = generator.integers(2, size=80)  # Every predictor's risk is 1/2.
        set_posterior_mean(model.distributions[0], (2 * y - 1) @ x / 3)
        c = certify(model, x, y, delta=0.2, predictor="draw")
        failures += c.bound < 0.5
        wrong_failures += inverse_kl(c.empirical_risk, math.log(1 / 0.2) / 80) < 0.5
    assert failures <= stats.binom.ppf(0.99, 15, 0.2) < wrong_failures


def test_a_vote_can_beat_the_factor_two():
    x, y = noisy_signs(4000, noise=0)
    c = certify(linear([1.2], 1.0), x, y, predictor="vote", votes=64, passes=20)
    wrong = stats.norm.cdf(-1.2)
    assert c.empirical_risk == pytest.approx(row_risks(x, y, wrong).mean(), abs=0.004)
    assert c.terms["tandem_risk"] == pytest.approx(wrong**2, abs=0.002)
    assert stats.binom.sf(31, 64, wrong) < c.bound < c.terms["gibbs_bound"]
    assert sum(c.delta_spent.values()) == pytest.approx(0.05)
    assert kpb.verify(c)
    x, y = noisy_signs(1000)
    c = certify(linear([9.0], 1.0), x, y, predictor="vote")
    assert c.bound == pytest.approx(2 * c.terms["gibbs_bound"])


@pytest.mark.backend
def test_the_vote_from_first_principles():
    """A pair of draws pays the KL twice and the choice of prior once, each bound at half delta."""
    (x, y), model = noisy_signs(2000, noise=0), linear([-3.0], 1.0, prior_candidates=5)
    set_posterior_mean(model.distributions[0], [1.2])
    c = certify(model, x, y, predictor="vote", votes=64, passes=10)

    def bound(risk, kl):
        upper = inverse_kl(risk, math.log(1 / 0.005) / 20_000)
        return inverse_kl(upper, (kl + math.log(5 * 2 * math.sqrt(2000) / 0.02)) / 2000)

    kl = 4.2**2 / 2
    gibbs, tandem = bound(c.empirical_risk, kl), bound(c.terms["tandem_risk"], 2 * kl)
    assert c.bound == pytest.approx(4 * (63 * tandem + gibbs) / 64, rel=1e-5)


@keras.saving.register_keras_serializable("tests")
class Squared(keras.Layer):
    """Right for nearly every draw of its weight around 0, and wrong for 0 itself."""

    def build(self, shape):
        self.weight = self.add_weight((), "zeros")

    def call(self, x):
        return x * (ops.square(self.weight) - 1e-3)


def test_coverage_of_a_mean_network_that_is_unlike_its_draws():
    network = keras.Sequential([keras.Input((1,)), Squared()])
    model = kpb.make_stochastic(network, prior_source="pretrained", prior_scale=1.0)
    for seed in range(0, 6, 2):
        (x, y), (fresh, _) = noisy_signs(400, seed, 0), noisy_signs(400, seed + 1, 0)
        c = certify(model, x, y, predictor="mean", unlabelled=fresh, from_logits=True)
        assert np.mean((np.asarray(kpb.export(model, c)(x))[:, 0] > 0) != y) == 1
        assert 2 * c.terms["gibbs_bound"] < 0.3
        assert c.bound == 1


@pytest.mark.backend
@pytest.mark.parametrize("distribution", ["normal", "laplace"])
def test_the_mean_from_first_principles(distribution):
    (x, y), (fresh, _) = noisy_signs(500), noisy_signs(3000, 1)
    model = linear([1.0], 1.0, distribution=distribution)
    set_posterior_mean(model.distributions[0], [2.0])
    c = certify(model, x, y, predictor="mean", unlabelled=fresh, held_out=True)
    differs = getattr(stats, distribution[:4] if distribution == "normal" else distribution).cdf(-2)
    assert c.terms["disagreement"] == pytest.approx(differs, abs=0.015)
    assert c.terms["disagreement"] * 3000 == pytest.approx(round(c.terms["disagreement"] * 3000))
    extra = inverse_kl(c.terms["disagreement"], -math.log(c.delta_spent["disagreement"]) / 3000)
    assert c.bound == pytest.approx(c.terms["gibbs_bound"] + extra)
    assert sum(c.delta_spent.values()) == pytest.approx(0.05)
    np.testing.assert_allclose(kpb.export(model, c)(x), model(x), rtol=1e-6)
    assert kpb.verify(c, model, x, y)


@pytest.mark.slow
def test_the_mean_needs_fresh_rows():
    seen, trained, (x, y), fresh = (blobs(60, seed) for seed in range(4))
    model = compiled(kpb.make_stochastic(mlp(), prior_data=seen), 60)
    model.fit(*trained, verbose=0)
    for rows, message in [(seen[0], "prior saw"), (trained[0], "trained or"), (x, "being cert")]:
        with pytest.raises(kpb.CertificationError, match=message):
            certify(model, x, y, predictor="mean", unlabelled=rows)
    with pytest.raises(kpb.CertificationError, match="must both have groups"):
        certify(model, x, y, predictor="mean", unlabelled=fresh[0], unlabelled_groups=np.arange(60))
    copied = certify(model, x, y, predictor="mean", unlabelled=np.tile(fresh[0], (3, 1)))
    assert copied.terms["unlabelled_n"] == 60


def hand_built():
    inputs = keras.Input((4,))
    inner = keras.Sequential([keras.Input((4,)), kpb.layers.Dense(5, "relu")])
    return keras.Model(inputs, kpb.layers.Dense(3, name="out")(inner(inputs)))


_WITHOUT_THE_LIBRARY = """
import json, sys
sys.modules["keras_pacbayes"] = None
import keras, numpy as np
models = [keras.saving.load_model(path) for path in sys.argv[1:]]
print(json.dumps([model.predict_on_batch(np.ones((1, 4))).tolist() for model in models]))
"""


@pytest.mark.backend
@pytest.mark.slow
def test_exported_models_load_without_the_library(tmp_path):
    (x, y), expected = blobs(), []
    normed = mlp(layers.Dense(5), layers.BatchNormalization(), layers.Dropout(0.5))
    for number, network in enumerate([normed, hand_built()]):
        model = move_posterior(untrained(network))
        before, c = model.digest(), certify(model, x, y, predictor="draw")
        shipped = kpb.export(model, c)
        assert model.digest() == before
        assert errors(shipped, x, y) == pytest.approx(c.empirical_risk)
        shipped.save(tmp_path / f"{number}.keras")
        assert kpb.verify(c, keras.saving.load_model(tmp_path / f"{number}.keras"), x, y)
        expected.append(shipped(np.ones((1, 4))))
    found = run_python(_WITHOUT_THE_LIBRARY, tmp_path / "0.keras", tmp_path / "1.keras").stdout
    np.testing.assert_allclose(json.loads(found), expected, rtol=1e-5)


@pytest.mark.backend
@tensorflow_only
def test_export_to_saved_model(tmp_path):
    import tensorflow as tf

    (x, y), model = blobs(), move_posterior(untrained())
    shipped = kpb.export(model, certify(model, x, y, predictor="draw"))
    shipped.export(tmp_path / "saved", verbose=False)
    served = tf.saved_model.load(tmp_path / "saved")
    np.testing.assert_allclose(served.serve(x), shipped(x), atol=1e-5)


def test_export_refuses_what_the_certificate_does_not_cover():
    (x, y), model = blobs(), untrained()
    with pytest.raises(kpb.CertificationError, match="not one fixed network"):
        kpb.export(model, certify(model, x, y))
    c = certify(model, x, y, predictor="draw")
    with pytest.raises(kpb.CertificationError, match="other weights"):
        kpb.export(move_posterior(model), c)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"predictor": "mean"}, "unlabelled="),
        ({"unlabelled": np.ones((9, 4))}, "go together"),
        ({"predictor": "mean", "unlabelled": np.ones((9, 5))}, "cannot run on `unlabelled`"),
        ({"predictor": "draw", "method": "catoni"}, "Use one of the methods 'kl', 'mixture'"),
        ({"predictor": "vote", "votes": 0}, "`votes`"),
        ({"predictor": "vote", "loss": "expected_error"}, "needs the error rate"),
        ({"predictor": "vote", "attack": kpb.PGD(0.1)}, "depends on the posterior"),
        ({"attack": "pgd"}, "must be a `kpb.PGD`"),
        ({"attack": kpb.PGD(0.1, clip=(0, 1))}, "outside the attack's"),
        (
            {
                "predictor": "mean",
                "unlabelled": np.ones((9, 4)),
                "loss": kpb.losses.ZeroOne(ignore_label=9),
            },
            "cannot use `ignore_label`",
        ),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        certify(untrained(), *blobs(20), **options)


def test_unlabelled_rows_and_their_groups_must_have_one_index():
    (x, y), fresh = blobs(60), pd.DataFrame(blobs(30)[0] + 1)
    groups = pd.Series(range(100, 130))[::-1]
    options = {"groups": np.arange(60), "unlabelled": fresh, "unlabelled_groups": groups}
    with pytest.raises(ValueError, match="index"):
        certify(untrained(), x, y, predictor="mean", **options)


def test_classes_that_are_held_out_take_no_passes():
    x, y = blobs(200)
    net = keras.Sequential([keras.Input(x.shape[1:]), layers.Dense(int(y.max()) + 1)])
    model, _ = kpb.fit_and_certify(net, x, y, "untrained", epochs=1, verbose=False)
    with pytest.raises(ValueError, match="Leave `passes` out"):
        kpb.certify_per_class(model, x, y, passes=3)


def test_classes_take_no_prevalence():
    with pytest.raises(ValueError, match="does not depend on `prevalence`"):
        kpb.certify_per_class(untrained(), *blobs(200), prevalence="rows")


def test_an_audit_without_rows_checks_its_declarations():
    with pytest.raises(ValueError, match="`prevalence`"):
        kpb.audit(untrained(), prevalence="both")
