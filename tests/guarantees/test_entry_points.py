"""Every mistake against every entry point that issues a guarantee."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers, ops
from scipy import stats
from support import certify, compiled, mlp
from support_numpy import blobs

import keras_pacbayes as kpb

SEEN, FRESH = blobs(300), blobs(300, seed=1)
GROUPS = np.arange(300) // 3


def unlabelled(x):
    return x.map(lambda inputs, _: inputs) if isinstance(x, tf.data.Dataset) else x


def mean_with(model, x, y, groups=None, **options):
    """The rows under test are the unlabelled ones."""
    clean_groups = None if groups is None else 10_000 + GROUPS
    fresh = {"unlabelled": unlabelled(x), "unlabelled_groups": groups}
    clean = options.pop("clean", blobs(300, seed=9))
    return certify(model, *clean, predictor="mean", groups=clean_groups, **fresh, **options)


def transferred(model, x, y, groups=None, clean=None):
    """The rows under test are the unlabelled ones."""
    clean_groups = None if groups is None else 10_000 + GROUPS
    first = kpb.holdout_bound(
        model, *(clean or blobs(300, seed=9)), groups=clean_groups, delta=0.02
    )
    return kpb.transfer(first, model, model.network, unlabelled(x), groups=groups, held_out=True)


def calibrated(model, x, y, **options):
    monitor = kpb.DriftMonitor.calibrate(model, x, rejection_rate=0.6, draws=2, **options)
    return monitor.classifier.guarantee


def one_call(model, x, y, **options):
    declared = {"prior_data": model.declared, "epochs": 1, "verbose": False}
    return kpb.fit_and_certify(model.network, x, y, **declared, **options)[1]


ENTRY_POINTS = {
    "certify": certify,
    "draw": lambda *given, **more: certify(*given, predictor="draw", **more),
    "per class": lambda *given, **more: kpb.certify_per_class(
        *given, classes=[0], predictor="draw", verbose=False, **more
    )[0],
    "unlabelled rows of the mean": mean_with,
    "unlabelled rows of a transfer": transferred,
    "unlabelled rows of a plan": lambda model, x, y, clean=None, **more: kpb.plan_labels(
        model, unlabelled(x), 20, **more
    ).certify([0] * 20),
    "metrics": kpb.certify_metrics,
    "threshold": lambda *given, **more: (
        kpb.choose_threshold(*given, "specificity[0]>=0.5", **more).guarantee
    ),
    "sets": lambda *given, **more: kpb.prediction_sets(*given, **more).guarantee,
    "holdout of the prior": kpb.holdout_bound,
    "holdout of the mean": lambda *given, **more: kpb.holdout_bound(
        *given, predictor="mean", **more
    ),
    "holdout of a plain model": lambda model, *rows, **more: kpb.holdout_bound(
        model.network, *rows, trained_on=model.declared, **more
    ),
    "for_error": lambda *given, **more: (
        kpb.SelectiveClassifier.for_error(*given, error=0.9, draws=2, **more).guarantee
    ),
    "for_rejection_rate": lambda model, x, y, **more: (
        kpb.SelectiveClassifier.for_rejection_rate(
            model, x, rejection_rate=0.6, draws=2, **more
        ).guarantee
    ),
    "monitor": calibrated,
    "fit_and_certify": one_call,
}
every_entry_point = pytest.mark.parametrize("entry", ENTRY_POINTS)


def without(*starts):
    kept = [name for name in ENTRY_POINTS if not name.startswith(starts)]
    return pytest.mark.parametrize("entry", kept)


def converted(network=None, seen=SEEN, **options):
    if network is None:
        network = mlp()
        network.set_weights([np.eye(4, 3), np.full(3, 0.1)])
    model = kpb.make_stochastic(network, prior_data=seen, **options)
    vars(model)["declared"] = seen
    return model


def table(rows, columns="abcd"):
    return pd.DataFrame(rows[0], columns=list("abcd"))[list(columns)], rows[1]


class Centre(layers.Layer):
    def call(self, x):
        return x - ops.mean(x, axis=0)


class Rescaled(keras.Sequential):
    def predict_step(self, *given):
        *state, x = given
        return super().predict_step(*state, keras.tree.map_structure(lambda a: a / 255, x))


def identical_first_rows():
    x = np.concatenate([np.tile(FRESH[0][:1], (40, 1)), FRESH[0]])
    return x, np.concatenate([np.tile(FRESH[1][:1], 40), FRESH[1]])


def with_a_blank():
    x = FRESH[0].copy()
    x[211, 2] = np.nan
    return x, FRESH[1]


def sequences(seed, fill=0, count=120):
    generator = np.random.default_rng(seed)
    tokens = [generator.integers(2, 30, generator.integers(6, 14)) for _ in range(count)]
    rows = tf.ragged.constant(tokens, tf.int32), generator.integers(3, size=count)
    dense = tf.data.Dataset.from_tensor_slices(rows).map(lambda x, y: (x, y))
    return dense.padded_batch(6, padding_values=(fill, np.int64(0)))


def text_network(mask_zero):
    embedding, pooling = (
        layers.Embedding(30, 4, mask_zero=mask_zero),
        layers.GlobalAveragePooling1D(),
    )
    return keras.Sequential(
        [keras.Input((None,), dtype="int32"), embedding, pooling, layers.Dense(3)]
    )


def own_predict():
    return Rescaled([keras.Input((4,)), layers.Dense(3)])


def with_a_blank_form(rows):
    return np.concatenate([rows[0], np.zeros((100, 4), "float32")]), np.arange(400) % 3


def oversampled():
    repeats = np.where(FRESH[1] == 2, 3, 1)
    return tuple(np.repeat(part, repeats, axis=0) for part in FRESH)


class AboveTheLeast(layers.Layer):
    def call(self, x):
        return x - ops.min(x)


def sorted_counts():
    return np.repeat(np.arange(300, dtype="float32")[:, None] // 60, 4, axis=1), FRESH[1]


def indexed_by_patient():
    return pd.DataFrame(FRESH[0], pd.Index(GROUPS, name="patient_id")), FRESH[1]


# Each gives the model, the rows and further arguments.
MISTAKES = {
    "the training rows": (lambda: (converted(), SEEN, {}), "300 of the 300 rows have inputs"),
    "the training rows in other columns": (
        lambda: (converted(), (SEEN[0][:, [0, 1, 3, 2]], SEEN[1]), {}),
        "in another order",
    ),
    "a reordered table": (
        lambda: (converted(seen=table(SEEN)), table(FRESH, "abdc"), {}),
        "Column 3 of `x` is 'd', but it was 'c'",
    ),
    "a shared group": (
        lambda: (converted(seen=(*SEEN, GROUPS)), FRESH, {"groups": GROUPS + 99}),
        "1 of the ids in `groups`",
    ),
    "training rows without their groups": (
        lambda: (converted(), FRESH, {"groups": GROUPS}),
        "have no group id",
    ),
    "rows without their groups": (
        lambda: (converted(seen=(*SEEN, GROUPS)), FRESH, {}),
        "came in groups",
    ),
    "batch statistics behind identical first rows": (
        lambda: (converted(mlp(Centre(name="centre"))), identical_first_rows(), {}),
        "'centre' for one example depends on the rest of its batch",
    ),
    "the batch's minimum on a sorted table": (
        lambda: (converted(mlp(AboveTheLeast(name="least"))), sorted_counts(), {}),
        "'least' for one example depends on the rest of its batch",
    ),
    "a common input that only training has": (
        lambda: (converted(seen=with_a_blank_form(SEEN)), FRESH, {}),
        "share far fewer of them than chance",
    ),
    "hardly any distinct inputs": (
        lambda: (converted(), tuple(np.repeat(part[:10], 30, axis=0) for part in FRESH), {}),
        "Only 10 of the 300 rows",
    ),
    "training rows before they were scaled": (
        lambda: (converted(seen=(9 + 2 * FRESH[0], FRESH[1])), FRESH, {}),
        "seems to have been rescaled",
    ),
    "an index of repeating ids": (
        lambda: (converted(), indexed_by_patient(), {}),
        "'patient_id' looks like an id",
    ),
    "a blank that is not filled in": (lambda: (converted(), with_a_blank(), {}), "row 211"),
    "a predict of its own": (lambda: (converted(own_predict()), FRESH, {}), "differs from its"),
}


@every_entry_point
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_refused(mistake, entry):
    make, message = MISTAKES[mistake]
    model, rows, options = make()
    with pytest.raises(ValueError, match=message):
        ENTRY_POINTS[entry](model, *rows, **options)


@every_entry_point
def test_the_honest_twin_passes(entry):
    model = converted(seen=(*table(SEEN), GROUPS))
    options = {"clean": table(blobs(300, seed=9))} if entry.startswith("unlabelled") else {}
    found = ENTRY_POINTS[entry](model, *table(FRESH), groups=GROUPS + 100, **options)
    headline = str(found).splitlines()[0]
    assert (
        "averaged over new groups that count equally" in headline or "random new group" in headline
    )
    assert headline.endswith(", and a single group may do worse.")
    assert found.cautions == []
    assert bool(found.provisos) == (entry == "unlabelled rows of a transfer")


@pytest.mark.slow
@without("unlabelled rows")
def test_padding_that_changes_the_output_is_refused(entry):
    model = converted(text_network(mask_zero=False), seen=sequences(0))
    with pytest.raises(kpb.CertificationError, match="the padding changes the model's output"):
        ENTRY_POINTS[entry](model, sequences(1), None)


@without("holdout of a plain model", "fit_and_certify")
def test_a_frozen_weight_that_changed_is_refused(entry):
    model = converted()
    model.network.layers[0].bias.assign([1, 0, 0])
    with pytest.raises(kpb.CertificationError, match="changed after `make_stochastic`"):
        ENTRY_POINTS[entry](model, *FRESH)


@without("unlabelled rows", "for_rejection_rate", "monitor")
def test_an_oversampled_class_is_refused(entry):
    with pytest.raises(kpb.CertificationError, match=r"Class 2 makes up 100%.*oversampled"):
        ENTRY_POINTS[entry](converted(), *oversampled())


@without("unlabelled rows", "for_rejection_rate", "monitor")
def test_pandas_indexes_that_disagree_are_refused(entry):
    x, y = pd.DataFrame(FRESH[0]).sample(frac=1, random_state=0), pd.Series(FRESH[1])
    with pytest.raises(ValueError, match="pandas indexes"):
        ENTRY_POINTS[entry](converted(), x, y)


@without("unlabelled rows", "for_rejection_rate", "monitor")
def test_a_missing_label_is_refused(entry):
    y = np.array(["a", "b", "c"], object)[FRESH[1]]
    y[7] = None
    with pytest.raises(ValueError, match="missing label"):
        ENTRY_POINTS[entry](converted(), FRESH[0], y)


@without("unlabelled rows", "for_rejection_rate", "monitor", "per class")
def test_class_frequencies_far_from_trainings_must_be_declared(entry):
    model = converted(seen=tuple(part[SEEN[1] < 2] for part in SEEN))
    with pytest.raises(kpb.CertificationError, match=r"class 2 makes up 0\.0% of the training"):
        ENTRY_POINTS[entry](model, *FRESH)
    found = ENTRY_POINTS[entry](model, *FRESH, prevalence="rows")
    assert "as frequent as in these rows" in str(found).splitlines()[0]


@pytest.mark.slow
@without("unlabelled rows of a plan")
def test_a_common_input_on_both_sides_needs_no_declaration(entry):
    model, clean = converted(seen=with_a_blank_form(SEEN)), with_a_blank_form(blobs(300, seed=9))
    options = {"clean": clean} if entry.startswith("unlabelled") else {}
    found = ENTRY_POINTS[entry](model, *with_a_blank_form(FRESH), **options)
    assert "no kind of row was copied more often" in str(found).splitlines()[0]


@pytest.mark.parametrize("entry", ["holdout of the prior", "holdout of the mean"])
def test_a_hold_out_bound_pays_for_the_priors_tried(entry):
    model = converted(prior_candidates=50)
    found = ENTRY_POINTS[entry](model, *FRESH)
    errors = np.sum(FRESH[0][:, :3].argmax(1) != FRESH[1])
    assert found.bound == pytest.approx(stats.beta.ppf(1 - 0.05 / 50, errors + 1, 300 - errors))
    assert kpb.verify(found, model, *FRESH)
    exported = kpb.export(model, found)
    assert kpb.holdout_bound(exported, *FRESH).bound == found.bound
    assert kpb.make_stochastic(exported, prior_source="pretrained").log_priors() == np.log(50)


def test_abstention_and_the_monitor_pay_for_the_priors_tried():
    picked, only = converted(prior_candidates=50), converted()

    def rates(model, delta):
        options = {"delta": delta, "draws": 2}
        by_error = kpb.SelectiveClassifier.for_error(model, *FRESH, error=0.3, **options)
        monitor = kpb.DriftMonitor.calibrate(
            model, FRESH[0], false_alarm=2 * delta, rejection_rate=0.5, draws=2
        )
        return by_error.guarantee.error, monitor.classifier.guarantee.rejection_rate

    assert rates(picked, 0.05) == pytest.approx(rates(only, 0.001))
    assert rates(picked, 0.05) != pytest.approx(rates(only, 0.05))


def test_choosing_among_declared_priors_on_the_held_out_rows_is_covered():
    network, failures = mlp(classes=2, features=20), 0
    for seed in range(8):
        generator = np.random.default_rng(seed)
        x, y = generator.normal(size=(200, 20)), generator.integers(2, size=200)
        kernels = generator.normal(size=(100, 20, 2))
        best = kernels[np.argmin(((x @ kernels).argmax(-1) != y).mean(axis=1))]
        network.set_weights([best, np.zeros(2)])
        model = kpb.make_stochastic(network, prior_source="pretrained", prior_candidates=100)
        failures += kpb.holdout_bound(model, x, y).bound < 0.5
    assert failures <= 1


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["holdout of the mean", "for_error", "monitor"])
def test_fit_records_no_groups_so_trained_on_must_give_them(entry):
    model, trained = compiled(converted(seen=(*SEEN, GROUPS)), 100), blobs(300, seed=2)
    model.fit(*trained, batch_size=300, verbose=0)
    run = ENTRY_POINTS[entry]
    with pytest.raises(kpb.CertificationError, match="have no group id"):
        run(model, *FRESH, groups=GROUPS + 200)
    with pytest.raises(kpb.CertificationError, match="of the ids in `groups`"):
        run(model, *FRESH, groups=GROUPS + 200, trained_on=(*trained, GROUPS + 150))
    assert run(model, *FRESH, groups=GROUPS + 200, trained_on=(*trained, GROUPS + 100)).n == 100


def test_trained_on_gives_a_stored_prior_its_groups():
    model = converted()
    with pytest.raises(kpb.CertificationError, match="of the ids in `groups`"):
        certify(model, *FRESH, groups=GROUPS + 99, trained_on=(*SEEN, GROUPS))
    declared = [(*SEEN, GROUPS), (*FRESH, GROUPS + 100)]
    found = certify(model, *FRESH, groups=GROUPS + 100, trained_on=declared)
    assert kpb.verify(found, model, *FRESH, groups=GROUPS + 100)


@pytest.mark.backend
def test_a_classifier_refuses_other_columns_in_use(tmp_path):
    network = converted().network
    kpb.SelectiveClassifier.for_error(network, *table(FRESH), error=0.5, held_out=True).save(
        tmp_path / "c.json"
    )
    classifier = kpb.SelectiveClassifier.load(tmp_path / "c.json", network)
    assert len(classifier.predict(table(SEEN)[0]).classes) == 300
    with pytest.raises(kpb.CertificationError, match="Column 1 of `x` is 'b'"):
        classifier.predict(table(SEEN, "bacd")[0])


@pytest.mark.backend
@pytest.mark.parametrize("fill", [0, 1])
def test_padding_is_found_whatever_its_value_or_side(fill):
    for rows in (sequences(0, fill), sequences(0, fill).map(lambda x, y: (x[:, ::-1], y))):
        with pytest.raises(kpb.CertificationError, match="the padding changes"):
            kpb.holdout_bound(text_network(mask_zero=False), rows)


@pytest.mark.backend
def test_masked_padding_passes_and_one_fixed_length_is_named():
    masked = kpb.holdout_bound(text_network(mask_zero=True), sequences(0))
    assert (masked.n, masked.provisos[1:]) == (120, [])
    fixed = sequences(0).unbatch().padded_batch(8, ((16,), ()))
    found = kpb.holdout_bound(text_network(mask_zero=False), fixed)
    assert "new rows are padded alike, to length 16" in str(found).splitlines()[0]


def test_padded_positions_may_not_be_scored():
    network = keras.Sequential([keras.Input((None,), dtype="int32"), layers.Embedding(30, 3)])
    tagged = sequences(0).map(lambda x, _: (x, tf.where(x > 0, 1 + x % 2, 0)))
    with pytest.raises(kpb.CertificationError, match="the padded positions are scored"):
        kpb.holdout_bound(network, tagged)
    assert kpb.holdout_bound(network, tagged, loss=kpb.losses.ZeroOne(ignore_label=0)).n == 120


def test_other_padding_does_not_hide_the_training_rows():
    def padded(length):
        return (
            sequences(0)
            .unbatch()
            .padded_batch(8, ((length,), ()))
            .map(lambda x, y: (tf.where(x > 0, x, 1), y))
        )

    with pytest.raises(kpb.CertificationError, match="with other padding"):
        kpb.holdout_bound(text_network(mask_zero=True), padded(16), trained_on=padded(20))


@pytest.mark.backend
def test_a_loss_that_reads_its_batch_is_found_behind_identical_first_rows():
    def relative(y, outputs):
        return ops.sigmoid(outputs[:, 0] - ops.mean(outputs[:, 0]))

    rows = tf.data.Dataset.from_tensor_slices(identical_first_rows()).batch(32)
    with pytest.raises(ValueError, match="depending on the rest of its batch"):
        kpb.holdout_bound(mlp(), rows, loss=relative)


@pytest.mark.parametrize("sizes", [[130] * 20, [2500] + [5] * 19], ids=["sorted", "lopsided"])
def test_a_random_network_that_favours_the_first_class_is_not_taken_for_trained(sizes):
    generator, y = np.random.default_rng(0), np.repeat(np.arange(20), sizes)
    x = generator.random((20, 16))[y] + 0.03 * generator.normal(size=(len(y), 16))
    kernels = generator.uniform(-0.4, 0.4, (200, 16, 20))
    network = mlp(classes=20, features=16)
    for kernel in kernels[((x[:100] @ kernels).argmax(-1) == 0).mean(axis=1) > 0.9][:4]:
        network.set_weights([kernel, np.zeros(20)])
        assert kpb.holdout_bound(kpb.make_stochastic(network, prior_source="untrained"), x, y).n


def test_a_sequential_that_was_built_by_its_first_call_names_its_padding():
    network = keras.Sequential(text_network(mask_zero=False).layers)
    network(np.ones((1, 16), "int32"))
    found = kpb.holdout_bound(network, sequences(0).unbatch().padded_batch(8, ((16,), ())))
    assert found.provisos[1:] == ["new rows are padded alike, to length 16"]


def test_a_guarantee_says_how_it_counts_positions():
    network = keras.Sequential([keras.Input((4, 1)), layers.Dense(3)])
    x, y = FRESH[0][..., None], np.tile([0, 1, 2, 9], (300, 1))
    model, loss = converted(network, (SEEN[0][..., None], y)), kpb.losses.ZeroOne(ignore_label=9)
    by_error = kpb.SelectiveClassifier.for_error(model, x, y, error=0.9, loss=loss, draws=2)
    assert (
        str(by_error.guarantee)
        .splitlines()[0]
        .endswith(
            "(as shares of each example's positions, with examples counting equally; not counting "
            "the label 9 for the errors); the rows are taken to be independent."
        )
    )
    by_markov = kpb.SelectiveClassifier.from_certificate(
        model, certify(model, x, y, loss=loss), 0.99
    )
    assert "the label 9 for both figures" in str(by_markov.guarantee).splitlines()[0]


def test_a_model_built_from_an_exported_one_keeps_its_record():
    model = converted(prior_candidates=3)
    exported = kpb.export(model, certify(model, *FRESH, predictor="draw"))
    for layer in (exported, exported.layers[0]):
        around = keras.Sequential([keras.Input((4,)), layer, layers.Softmax()])
        with pytest.raises(kpb.CertificationError, match="trained or certified on"):
            kpb.holdout_bound(around, *FRESH)
        assert kpb.holdout_bound(around, *blobs(seed=4)).terms["candidates"] == 3


@pytest.mark.parametrize("end", [0, -1])
def test_a_common_first_word_or_final_mark_is_not_taken_for_padding(end):
    generator, batches = np.random.default_rng(0), []
    for length in (5, 6, 7):
        tokens = generator.integers(2, 50, (40, length))
        tokens[generator.random(40) < 0.7, end] = 1
        batches.append((tokens, generator.integers(2, size=40)))
    specs = (tf.TensorSpec((None, None), "int64"), tf.TensorSpec((None,), "int64"))
    dataset = tf.data.Dataset.from_generator(lambda: batches, output_signature=specs)
    body = [layers.Embedding(50, 4), layers.GlobalAveragePooling1D(), layers.Dense(2)]
    network = keras.Sequential([keras.Input((None,), dtype="int64"), *body])
    assert kpb.holdout_bound(network, dataset).n == 120
