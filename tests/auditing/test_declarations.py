"""What a model has seen is read from its record, or declared, and is never forgotten."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy import stats
from support import blobs, certify, mlp

import keras_pacbayes as kpb

X, Y = blobs(300)
FRESH = blobs(300, seed=1)
DECLARED = "has seen none of these rows, nor a copy of one (declared, not checked)"


def good():
    network = mlp()
    network.set_weights([np.eye(4, 3), np.zeros(3)])
    return network


def reloaded(network, folder):
    network.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def transferred(network, x, y, **options):
    first = kpb.holdout_bound(network, X, Y, delta=0.02, trained_on=blobs(seed=5))
    return kpb.transfer(first, network, good(), x, **options)


def with_a_baseline(network, x, y, **options):
    model = kpb.make_stochastic(good(), prior_data=blobs(seed=5))
    return kpb.certify_metrics(model, x, y, baseline=network, predictor="mean", **options)


FOR_PLAIN_MODELS = {
    "metrics": kpb.certify_metrics,
    "baseline": with_a_baseline,
    "transfer": transferred,
    "for_error": lambda *given, **more: (
        kpb.SelectiveClassifier.for_error(*given, error=0.5, **more).guarantee
    ),
    "for_rejection_rate": lambda network, x, y, **more: (
        kpb.SelectiveClassifier.for_rejection_rate(network, x, rejection_rate=0.5, **more).guarantee
    ),
    "monitor": lambda network, x, y, **more: (
        kpb.DriftMonitor.calibrate(network, x, rejection_rate=0.5, **more).classifier.guarantee
    ),
}


def headline(result):
    return str(result).splitlines()[0]


@pytest.mark.parametrize("entry", FOR_PLAIN_MODELS)
def test_without_a_record_the_rows_are_checked_or_declared(entry):
    run = FOR_PLAIN_MODELS[entry]
    with pytest.raises(kpb.CertificationError, match=r"`trained_on=`.*`held_out=True`"):
        run(good(), *FRESH)
    assert DECLARED in headline(run(good(), *FRESH, held_out=True))
    assert "not checked" not in headline(run(good(), *FRESH, trained_on=blobs(seed=5)))
    with pytest.raises(kpb.CertificationError, match="are in `trained_on`"):
        run(good(), *FRESH, trained_on=FRESH, held_out=True)


def test_calling_holdout_bound_is_the_declaration():
    assert DECLARED in headline(kpb.holdout_bound(good(), X, Y))
    with pytest.raises(kpb.CertificationError, match="held_out=True"):
        kpb.holdout_bound(good(), X, Y, held_out=False)
    with pytest.raises(ValueError, match="must be True or False"):
        kpb.holdout_bound(good(), X, Y, held_out=FRESH)


def test_a_pretrained_prior_is_a_declaration_too():
    model = kpb.make_stochastic(good(), prior_source="pretrained")
    assert f"the pretrained network {DECLARED}" in headline(certify(model, X, Y))


@pytest.fixture(scope="module")
def best_of_twenty():
    keras.utils.set_random_seed(0)
    options = {"predictor": "mean", "attempts": 20, "verbose": False}
    model, found = kpb.fit_and_certify(mlp(), X, Y, "untrained", **options)
    return model, found, kpb.split(X, Y, found.terms["prior_fraction"])[1]


def test_a_reloaded_export_is_refused_or_gives_the_same(best_of_twenty, tmp_path):
    model, found, held = best_of_twenty
    errors = round(found.empirical_risk * found.n)
    assert found.bound == pytest.approx(stats.beta.isf(0.05 / 20, errors + 1, found.n - errors))
    shipped = kpb.export(model, found)
    loaded = reloaded(shipped, tmp_path)
    assert kpb.certify_metrics(shipped, X, Y)["error"].bound == pytest.approx(found.bound)
    with pytest.raises(kpb.CertificationError, match="held_out=True"):
        kpb.certify_metrics(loaded, X, Y)
    for each in (model, shipped, loaded):
        assert kpb.holdout_bound(each, *held).bound == pytest.approx(found.bound)
    assert kpb.verify(found, loaded, X, Y)


def test_recorded_attempts_are_paid_everywhere(best_of_twenty, tmp_path):
    model, found, held = best_of_twenty
    assert certify(model, *held).delta_spent["other_attempts"] == pytest.approx(0.05 * 19 / 20)
    assert kpb.next_stage(model).log_priors() == pytest.approx(np.log(20))
    shipped, copy = kpb.export(model, found), mlp()
    copy.set_weights(shipped.get_weights())
    expected = FOR_PLAIN_MODELS["for_error"](copy, *FRESH, held_out=True, delta=0.05 / 20).error
    for each in (shipped, reloaded(shipped, tmp_path)):
        assert FOR_PLAIN_MODELS["for_error"](each, *FRESH, held_out=True).error == expected
        prior = kpb.make_stochastic(each, prior_source="pretrained")
        assert prior.log_priors() == pytest.approx(np.log(20))


def test_an_export_that_trained_further_has_no_whole_record(best_of_twenty):
    shipped = kpb.export(*best_of_twenty[:2])
    around = keras.Sequential([keras.Input((4,)), shipped, layers.Dense(3)])
    with pytest.raises(kpb.CertificationError, match="held_out=True"):
        kpb.certify_metrics(around, *FRESH)
    shipped.layers[0].bias.assign([0.1, 0, 0])
    with pytest.raises(kpb.CertificationError, match="held_out=True"):
        kpb.certify_metrics(shipped, *FRESH)


def test_groups_are_not_forgotten(tmp_path):
    model = kpb.make_stochastic(mlp(), prior_source="untrained")
    found = certify(model, X, Y, groups=np.arange(300) // 10, predictor="draw")
    loaded = reloaded(kpb.export(model, found), tmp_path)
    for call in (
        lambda: kpb.certify_metrics(model, X, Y, predictor="draw"),
        lambda: certify(model, X, Y),
        lambda: kpb.holdout_bound(model, X, Y),
        lambda: kpb.holdout_bound(loaded, *FRESH),
    ):
        with pytest.raises(kpb.CertificationError, match="came in groups"):
            call()
    assert kpb.holdout_bound(loaded, *FRESH, groups=np.arange(300) // 10).n == 30


def test_a_balanced_test_set_allows_only_what_does_not_depend_on_prevalence():
    generator = np.random.default_rng(0)

    def sample(rows, share):
        y = generator.random(rows) < share
        return generator.normal(size=(rows, 1)) + 3 * y[:, None], y

    def metrics(names, **options):
        return kpb.certify_metrics(lambda x: x[:, 0] > 1.5, *balanced, names, **options)

    balanced, rare = sample(1000, 0.5), sample(2000, 0.03)
    assert metrics(["sensitivity", "specificity"], trained_on=rare).provisos == []
    for prevalence in (None, "training"):
        with pytest.raises(kpb.CertificationError, match="class frequencies differ"):
            metrics(["sensitivity", "precision"], trained_on=rare, prevalence=prevalence)
    found = metrics("precision", trained_on=rare, prevalence="rows")
    assert "as frequent as in these rows, and not as in training" in str(found["precision"])


@pytest.mark.parametrize("kind", [kpb.losses.SquaredError, kpb.losses.AbsoluteError])
def test_a_range_that_was_read_off_the_rows_is_refused(kind):
    y = np.random.default_rng(0).lognormal(size=(300, 2))

    def bound(targets, low, high):
        outputs = np.shape(targets)[1:]
        return kpb.holdout_bound(
            lambda x: np.ones((len(x), *outputs)), X, targets, loss=kind(low, high)
        )

    for targets, low, high in [
        (y[:, 0], 0, y[:, 0].max()),
        (y[:, 0], y[:, 0].min(), 500),
        (y, 0, [500, y[:, 1].max()]),
    ]:
        with pytest.raises(kpb.CertificationError, match="one most extreme target"):
            bound(targets, low, high)
    assert bound(np.minimum(y[:, 0], 5.0), 0, 5).n == 300  # Many rows are at a true cap.
    assert bound(np.r_[0, y[1:, 0]], 0, 500).n == 300
    assert bound(np.r_[7, np.arange(299) % 7], 0, 7).n == 300


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("extreme", [np.min, np.max])
def test_a_function_that_reads_its_batchs_extreme_is_refused(extreme, dtype):
    for values in range(2, 7):
        x = np.sort(np.arange(300) % values).astype(dtype)[:, None]
        with pytest.raises(kpb.CertificationError, match="depends on the rest of its batch"):
            kpb.holdout_bound(lambda rows: rows == extreme(rows), x, x > 0, duplicates="natural")
