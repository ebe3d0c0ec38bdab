"""What a model has seen is read from its record, or declared, and is never forgotten."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy import stats
from support import certify, compiled, mlp, move_posterior
from support_numpy import blobs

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
    "threshold": lambda *given, **more: kpb.choose_threshold(*given, "recall[0]>=0.5", **more),
    "sets": kpb.prediction_sets,
    "choice": lambda network, *rows, **more: kpb.choose_model([network], *rows, **more)[1],
    "plan": lambda network, x, y, **more: kpb.plan_labels(network, x, 9, **more).certify(y[:9]),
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
    expected = FOR_PLAIN_MODELS["for_error"](copy, *FRESH, held_out=True, delta=0.05 / 20)
    for each in (shipped, reloaded(shipped, tmp_path)):
        assert (
            FOR_PLAIN_MODELS["for_error"](each, *FRESH, held_out=True).rejection_rate
            == expected.rejection_rate
        )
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


def test_an_export_behind_a_scaler_no_longer_knows_its_rows():
    model = kpb.make_stochastic(good(), prior_data=(X, Y))
    exported = kpb.export(model, kpb.holdout_bound(model, *FRESH))
    scaled = keras.Sequential([keras.Input((4,)), layers.Rescaling(0.9), exported])
    with pytest.raises(kpb.CertificationError, match="held_out=True"):
        kpb.certify_metrics(scaled, X / 0.9, Y)


def test_a_loaded_export_asks_for_classes_that_are_not_sorted(tmp_path):
    names = np.array(["low", "medium", "high"])
    found = kpb.holdout_bound(good(), X, names[Y], class_names=names)
    loaded = reloaded(kpb.export(good(), found), tmp_path)

    def decide(rows):
        return names[rows[:, :3].argmax(axis=1)]

    with pytest.raises(ValueError, match="an order of their own"):
        kpb.holdout_bound(loaded, X, names[Y])
    with pytest.raises(ValueError, match="an order of their own"):
        kpb.certify_metrics(decide, X, names[Y], baseline=loaded, held_out=True)
    assert kpb.holdout_bound(loaded, X, names[Y], class_names=names).bound == found.bound


def test_a_posterior_whose_weights_were_set_has_no_record():
    model = move_posterior(kpb.make_stochastic(good(), prior_data=(X, Y)))
    with pytest.raises(kpb.CertificationError, match="its weights were set"):
        kpb.certify_metrics(model, *FRESH, predictor="mean")


def test_adapters_on_an_export_pay_for_its_attempts():
    options = {"predictor": "mean", "attempts": 20, "epochs": 1, "verbose": False}
    exported = kpb.export(*kpb.fit_and_certify(mlp(), X, Y, "untrained", **options))
    adapted = kpb.add_lora(exported, 2, layers="head", prior_data=(X, Y))
    assert kpb.holdout_bound(adapted, *FRESH).terms["candidates"] == 20


def test_a_proviso_names_the_rows_that_it_is_about():
    model = kpb.make_stochastic(good(), prior_data=(X, Y))
    previous = kpb.holdout_bound(good(), *FRESH, delta=0.02)
    (proviso,) = certify(model, *FRESH, previous=previous).provisos
    assert proviso.startswith("the prior network has seen none of the earlier rows")

    model = kpb.make_stochastic(good(), prior_data=(X, Y))
    options = {"predictor": "mean", "unlabelled": blobs(seed=7)[0], "held_out": True}
    (proviso,) = certify(move_posterior(model), *FRESH, **options).provisos
    assert proviso.startswith("the model has seen none of the unlabelled rows")


def test_a_posterior_is_not_certified_on_a_rebalanced_part_of_its_rows():
    x, y = blobs(900)
    model = compiled(kpb.make_stochastic(mlp(), prior_source="untrained"), 900)
    model.fit(x, y, batch_size=900, verbose=0)
    with pytest.raises(kpb.CertificationError, match="class frequencies differ"):
        certify(model, x[y > 0], y[y > 0])


def test_oversampling_in_training_needs_one_declaration():
    seen = tuple(np.repeat(part, np.where(Y == 2, 9, 1), axis=0) for part in (X, Y))
    assert kpb.holdout_bound(good(), *FRESH, trained_on=seen, prevalence="rows").n == 300


def test_a_range_that_was_read_before_the_split_or_by_a_scaler_is_refused():
    y = np.exp(np.sort(X[:, 0]))
    seen, loss = (X[200:], y[200:]), kpb.losses.AbsoluteError(0, float(y.max()))
    with pytest.raises(kpb.CertificationError, match="most extreme target"):
        kpb.holdout_bound(mlp(classes=1), X[:200], y[:200], loss=loss, trained_on=seen)
    scaled = (y - y.min()) / np.ptp(y)
    with pytest.raises(kpb.CertificationError, match="most extreme target"):
        kpb.holdout_bound(mlp(classes=1), X, scaled, loss=kpb.losses.AbsoluteError(0, 1))


def test_a_rare_class_or_a_blank_that_depends_on_its_batch_is_found():
    is_rare = np.arange(300) % 50 == 7

    def stands_out(rows):
        return rows[:, 0] - rows[:, 0].mean() > 3 * rows[:, 0].std()

    def filled_from_its_batch(rows):
        return np.where(np.isnan(rows[:, 0]), np.nansum(rows[:, 1]) ** 2, -1) > 400

    for function, change in [(stands_out, 50), (filled_from_its_batch, np.nan)]:
        x = X.copy()
        x[is_rare, 0] += change
        with pytest.raises(kpb.CertificationError, match="depends on the rest of its batch"):
            kpb.holdout_bound(function, x, is_rare)
