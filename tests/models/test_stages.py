"""`next_stage`, `certify(previous=)` and `subspace=` on models."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import stats
from stored import PRIOR_ROWS
from support import (
    as_if_fitted,
    certify,
    compiled,
    linear,
    mlp,
    move_posterior,
    set_posterior_mean,
    untrained,
)
from support_numpy import ROOT, blobs, noisy_signs, row_risks
from tensorflow_probability import distributions as tfd

import keras_pacbayes as kpb
from keras_pacbayes.bounds.classical import Terms, mixture
from keras_pacbayes.models.families import Subspace, share_dimensions
from keras_pacbayes.models.predictors import Posterior, exact_draw


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"distribution": "laplace"}, {"prior_scale_grid": [0.1, 1]}, {"subspace": 9}]
)
def test_a_stage_starts_where_the_last_one_ended(options, tmp_path):
    first = as_if_fitted(untrained(mlp(layers.Dense(5)), **options))
    second = as_if_fitted(kpb.next_stage(first), seed=1)
    third = kpb.next_stage(second)
    assert (third.kl(), third.log_priors()) == (0, 0)
    for earlier, later in zip(second.distributions, third.distributions, strict=True):
        np.testing.assert_allclose(later.mean_and_variance(np), earlier.mean_and_variance(np), 1e-4)
    by_tfp = sum(float(tfd.kl_divergence(e.posterior, e.prior)) for e in second.distributions)
    assert second.kl() == pytest.approx(by_tfp, rel=1e-6)
    for earlier, later in zip(first.distributions, second.distributions, strict=True):
        np.testing.assert_allclose(later.prior.stddev(), earlier.posterior.stddev(), 1e-5)
    second.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert certify(loaded, *blobs()) == certify(second, *blobs())


def test_a_stage_of_adapters_is_saved_whole(tmp_path):
    base = mlp()
    first = as_if_fitted(kpb.add_lora(base, 2, layers="head", prior_source="pretrained"))
    second = move_posterior(kpb.next_stage(first), seed=1)
    kpb.save_adapters(second, tmp_path / "adapters.npz")
    loaded = kpb.load_adapters(base, tmp_path / "adapters.npz")
    options = {"previous": certify(first, *blobs(), delta=0.01)}
    assert certify(loaded, *blobs(seed=1), **options) == certify(second, *blobs(seed=1), **options)


@pytest.mark.backend
@pytest.mark.parametrize("earlier", ["gibbs", "holdout"])
def test_the_excess_loss_is_measured_against_the_certified_predictor(earlier):
    x, y = noisy_signs(400)
    if earlier == "gibbs":
        first = linear([0.0], 1.0)
        set_posterior_mean(first.distributions[0], 0.5)
        first.record.facts.posterior = first.posterior_digest()
        model, previous = kpb.next_stage(first), certify(first, *noisy_signs(400, 1), delta=0.02)
    else:
        model = linear([0.5], 1.0)
        previous = kpb.holdout_bound(model, x, y, delta=0.02)
    set_posterior_mean(model.distributions[0], 1.5)
    found = certify(model, x, y, previous=previous, passes=200, attempts=2, delta=0.1)
    new = row_risks(x, y, stats.norm.cdf(-1.5))
    old = row_risks(x, y, stats.norm.cdf(-0.5) if earlier == "gibbs" else 0.0)
    assert found.kl == pytest.approx(0.5)
    assert found.empirical_risk == pytest.approx(new.mean(), abs=0.004)
    assert found.terms["worse_risk"] == pytest.approx(np.mean(new * (1 - old)), abs=0.004)
    assert 1 - found.terms["not_better_risk"] == pytest.approx(np.mean(old * (1 - new)), abs=0.005)
    assert found.delta_spent["previous"] == 0.02
    assert found.delta_spent["worse_pac_bayes"] == pytest.approx(0.8 * (0.1 / 2 - 0.02) / 3)
    assert kpb.verify(found, model, x, y)
    for name in ("previous_bound", "worse_risk_bound"):
        forged = dataclasses.replace(found, terms={**found.terms, name: found.terms[name] / 2})
        assert not kpb.verify(forged)


@pytest.mark.slow
def test_an_update_on_few_rows_keeps_what_many_rows_proved():
    first, new_rows = linear([4.0], 1.0), noisy_signs(300, seed=1, noise=0.3)
    x, y = noisy_signs(20_000, noise=0.3)
    first_of_each = np.unique(x, return_index=True)[1]
    previous = certify(first, x[first_of_each], y[first_of_each], delta=0.025)
    second = compiled(kpb.next_stage(first), 300, rate=1e-3)
    second.fit(*new_rows, verbose=0)
    updated = certify(second, *new_rows, previous=previous, method="mixture", passes=20)
    assert 0.3 < updated.bound == updated.terms["excess_bound"] < certify(second, *new_rows).bound
    assert "The earlier certificate" in str(updated)


def test_a_previous_certificate_for_anything_else_is_refused():
    old, (x, y), first = blobs(), blobs(seed=1), as_if_fitted(untrained())
    second, good = kpb.next_stage(first), certify(first, *old, delta=0.02)

    def refused(message, previous=good, model=second, rows=(x, y), **options):
        with pytest.raises(ValueError, match=message):
            certify(model, *rows, previous=previous, **options)

    start = "not for the predictor that this model started from"
    refused(start, model=first)
    refused(start, certify(first, *old, delta=0.02, predictor="draw"))
    refused(start, certify(first, *old, delta=0.02, predictor="vote"))
    refused(start, kpb.holdout_bound(first, *old, delta=0.02))
    refused(start, certify(untrained(), *old, delta=0.02))
    refused("same built-in loss", loss="expected_error")
    refused("must have groups, or neither", groups=np.arange(200) // 2)
    refused("attack", attack=kpb.PGD(0.1, steps=1))
    refused("true class is 0", kpb.certify_per_class(first, *old, delta=0.02, verbose=False)[0])
    refused("has spent 0.02", delta=0.02)
    refused("inconsistent", dataclasses.replace(good, bound=0.01))
    refused("Use one of the predictors 'gibbs'", predictor="draw")
    refused("`previous` must be", "certificate.json")
    refused("the prior saw", model=kpb.next_stage(first), rows=old)
    refused(start, certify(move_posterior(first, seed=5), *old, delta=0.02))


def test_the_earlier_delta_is_paid_for_each_prior_tried():
    x, y = blobs()
    first = untrained(prior_candidates=20)
    for model, previous, tried in [
        (first, kpb.holdout_bound(first.network, x, y, delta=0.002), 20),
        (kpb.next_stage(first, prior_candidates=5), certify(first, x, y, delta=0.002), 5),
    ]:
        found = certify(model, x, y, previous=previous)
        assert found.delta_spent["previous"] == pytest.approx(0.002 * tried)
        assert kpb.verify(found)
        with pytest.raises(kpb.CertificationError, match=f"each of the {tried} priors"):
            certify(model, x, y, previous=previous, delta=0.01)
    paid_already = kpb.holdout_bound(first, x, y, delta=0.002)
    assert certify(first, x, y, previous=paid_already).delta_spent["previous"] == 0.002


@pytest.mark.slow
def test_a_stage_needs_the_groups_that_fit_did_not_record():
    (x, y), groups, first = blobs(), np.arange(200) % 50, compiled(untrained(), 100)
    first.fit(x[:100], y[:100], verbose=0)
    with pytest.raises(kpb.CertificationError, match="have no group id"):
        certify(kpb.next_stage(first), x[100:], y[100:], groups=groups[100:])
    declared = kpb.next_stage(first, prior_data=(x[:100], y[:100], groups[:100]))
    with pytest.raises(kpb.CertificationError, match="of groups that the prior saw"):
        certify(declared, x[100:], y[100:], groups=groups[100:])
    assert certify(declared, x[100:], y[100:], groups=groups[100:] + 50).n == 50


@pytest.mark.slow
def test_a_stage_knows_every_row_that_shaped_its_prior():
    (x, y), model = blobs(), compiled(untrained(prior_candidates=3), 200)
    model.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(50), verbose=0)
    with pytest.raises(kpb.CertificationError, match="Pass them as `prior_data`"):
        kpb.next_stage(model)
    later = kpb.next_stage(kpb.next_stage(model, prior_data=(x, y), prior_candidates=2))
    assert later.log_priors() == pytest.approx(np.log(6))
    with pytest.raises(kpb.CertificationError, match="the prior saw"):
        certify(later, x, y)
    later.distributions[0]._widths[0].assign(2 * later.distributions[0]._widths[0])
    with pytest.raises(kpb.CertificationError, match="changed after"):
        kpb.audit(later)
    with pytest.raises(kpb.CertificationError, match="changed after"):
        kpb.next_stage(later)


@pytest.mark.backend
def test_a_subspace_draws_along_its_own_directions_only():
    model = move_posterior(untrained(prior_scale=0.3, subspace=4))
    each, generator = model.distributions[0], np.random.default_rng(0)
    parts = Subspace([(4, 3), (3,)], 4).spread(np.eye(4), np)
    basis = np.concatenate([part.reshape(4, -1) for part in parts], axis=1)
    assert np.array_equal(np.abs(basis).sum(axis=0), np.ones(15))
    assert sorted(np.abs(basis).sum(axis=1)) == [3, 4, 4, 4]

    def coordinates(values):
        change = np.concatenate(
            [np.ravel(v - c.numpy()) for v, c in zip(values, each.centres(), strict=True)]
        )
        found = np.linalg.lstsq(basis.T, change)[0]
        np.testing.assert_allclose(found @ basis, change, atol=1e-6)
        return found

    drawn = np.array([coordinates(Posterior(model).draw(generator)) for _ in range(400)])
    standard = (drawn - each.posterior.mean().numpy()) / each.posterior.stddev().numpy()
    assert stats.kstest(standard.ravel(), "norm").pvalue > 0.01
    exact = exact_draw(model, 0)
    at = coordinates(exact.values)
    expected = float(each.posterior.log_prob(at) - each.prior.log_prob(at))
    assert exact.log_ratio == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_subspace_model_learns_and_its_certificates_cover_new_data():
    (x, y), (new_x, new_y) = blobs(1500), blobs(3000, seed=1)
    model = compiled(untrained(mlp(layers.Dense(30, "relu")), subspace=60), 1500, rate=0.03)
    assert sum(np.prod(v.shape) for e in model.distributions for v in e._shifts) <= 60
    model.fit(x, y, batch_size=100, epochs=10, verbose=0)
    gibbs, draw = (certify(model, x, y, predictor=p, method="mixture") for p in ("gibbs", "draw"))
    errors = kpb.sample_predictions(model, new_x, 200, seed=0, batch_size=3000).argmax(-1) != new_y
    assert gibbs.empirical_risk == pytest.approx(errors.mean(), abs=0.03)
    assert errors.mean() < gibbs.bound < 0.4
    exported = kpb.export(model, draw)
    assert np.mean(np.argmax(exported(new_x), -1) != new_y) < draw.bound
    assert kpb.verify(draw, model, x, y)


def test_a_subspace_that_memorises_random_labels_is_covered():
    """The risk is 1/2. Leaving out the log ratio would certify far less."""
    model, generator, found = linear(np.zeros(60), 1.0, subspace=30), np.random.default_rng(0), []
    each, basis = model.distributions[0], Subspace([(60, 1)], 30).spread(np.eye(30), np)[0][..., 0]
    for _ in range(12):
        x, y = generator.normal(size=(24, 60)), generator.integers(2, size=24)
        fitting = np.linalg.lstsq(x @ basis.T, 8.0 * (2 * y - 1))[0]
        each._shifts[0].assign(fitting / float(each._gain.numpy()))
        c = certify(model, x, y, predictor="draw", method="mixture")
        found.append([c.bound, mixture(Terms(c.empirical_risk, 0, 24, 0.05))])
    failures, wrong_failures = np.sum(np.array(found) < 0.5, axis=0)
    assert failures <= stats.binom.ppf(0.999, 12, 0.05) < wrong_failures


def test_small_layers_stay_whole_and_leave_their_dimensions_to_the_others():
    assert share_dimensions(310, [10, 10_000, 40_000]) == [3, 102, 204]
    assert share_dimensions(3010, [10, 10_000, 40_000]) == [0, 1000, 2000]
    assert share_dimensions(100, [10, 20]) == [0, 0]


def test_hand_built_layers_take_no_subspace():
    network = mlp(kpb.layers.Dense(3))
    with pytest.raises(ValueError, match="plain Keras layers"):
        untrained(network, subspace=5)


@pytest.mark.parametrize(
    "folder", sorted(ROOT.glob("tests/fixtures/format_*")), ids=lambda path: path.name
)
def test_stored_stages_open_whole(folder):
    stage = keras.saving.load_model(folder / "stage.keras")
    names = ("previous", "recursive", "stage_draw")
    previous, recursive, draw = (kpb.Certificate.load(folder / f"{name}.json") for name in names)
    assert kpb.verify(recursive, stage, *PRIOR_ROWS)
    assert kpb.verify(draw, kpb.export(stage, draw), *PRIOR_ROWS)
    assert certify(stage, *PRIOR_ROWS, previous=previous).kl == recursive.kl
