"""Classifiers from keras-hub, on raw texts and images. The Task's own `predict` is the oracle."""

import hub_tasks
import keras
import keras_hub
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hub_tasks import CLASSIFIERS, bert, lively, pictures, reviews, vit
from scipy import stats
from support import certify, compiled, move_posterior, untrained
from support_numpy import ROOT, run_python

import keras_pacbayes as kpb

pytestmark = pytest.mark.slow

TEXTS, LABELS = reviews(60)


def errors(task, x, y):
    return np.mean(task.predict(x, verbose=0).argmax(-1) != y)


@pytest.mark.parametrize(
    "name", [pytest.param("bert", marks=pytest.mark.backend), "distilbert", "vit"]
)
def test_adapters_and_a_new_head_learn_and_export_as_a_task(name, tmp_path):
    build, make_rows = CLASSIFIERS[name]
    task, (x, y) = lively(build()), make_rows(400)
    before = task.get_weights()
    model = kpb.add_lora(task, prior_source="pretrained")
    model.compile("adam", kpb.PacBayesLoss(model, 10**5))
    model.fit(x, y, epochs=12, verbose=0)
    certificate = certify(model, x, y, predictor="draw")
    assert certificate.empirical_risk < 0.2
    for old, new in zip(before, task.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)

    kpb.export(model, certificate).save(tmp_path / "task.keras")
    shipped = keras.saving.load_model(tmp_path / "task.keras")
    assert type(shipped) is type(task)
    assert errors(shipped, x, y) == pytest.approx(certificate.empirical_risk)
    assert kpb.verify(certificate, shipped, x, y)

    model.save(tmp_path / "model.keras")
    kpb.save_adapters(model, tmp_path / "adapters.npz")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert kpb.verify(certificate, loaded)
    assert kpb.load_adapters(task, tmp_path / "adapters.npz").digest() == model.digest()
    np.testing.assert_allclose(loaded.predict(x[:3]), model.predict_on_batch(x[:3]), atol=1e-3)


@pytest.mark.parametrize("name", ["bert", pytest.param("vit", marks=pytest.mark.backend)])
def test_one_call_on_a_task_as_it_comes_compiled(name):
    build, make_rows = CLASSIFIERS[name]
    x, y = make_rows(200)
    options = {"predictor": "draw", "verbose": False}
    model, certificate = kpb.fit_and_certify(build(), x, y, "untrained", **options)
    assert certificate.bound < 0.25
    held_out = kpb.split(x, y, certificate.terms["prior_fraction"])[1]
    measured = errors(kpb.export(model, certificate), *held_out)
    assert measured == pytest.approx(certificate.empirical_risk)


def test_a_head_is_centred_on_made_up_texts_and_merges_exactly():
    task = hub_tasks.distilbert()
    model = move_posterior(kpb.add_lora(task, prior_source="pretrained"), size=1)
    features = task.backbone.predict(task.preprocessor(TEXTS), verbose=0)[:, 0]
    centre = model.network.adapters[-2].centre
    assert np.linalg.norm(features - centre) < 0.1 * np.linalg.norm(features)
    bound = kpb.holdout_bound(model, TEXTS, LABELS, predictor="mean", held_out=True)
    mean = kpb.export(model, bound)
    np.testing.assert_allclose(mean.predict(TEXTS), model.predict(TEXTS), atol=1e-4)


class Items(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return TEXTS[index::3], LABELS[index::3]


def test_every_container_of_texts_gives_the_same_bound_and_trains():
    task = bert()
    rows = tf.data.Dataset.from_tensor_slices((TEXTS, LABELS))
    forms = [(TEXTS, LABELS), (np.array(TEXTS), LABELS), (pd.Series(TEXTS), list(LABELS))]
    forms += [(rows.batch(7), None), (Items(), None)]
    found = [kpb.holdout_bound(task, *form) for form in [*forms, (rows, None)]]
    wrong = round(60 * errors(task, TEXTS, LABELS))
    assert {each.digests["data"] for each in found} == {found[0].digests["data"]}
    for each in found:
        assert each.bound == pytest.approx(stats.beta.ppf(0.95, wrong + 1, 60 - wrong))

    model = compiled(untrained(task), 60)
    for form in forms:
        digest = model.digest()
        model.fit(*form, verbose=0)
        assert model.digest() != digest
    assert kpb.sample_predictions(model, TEXTS, 2).shape == (2, 60, 2)
    assert len(kpb.SelectiveClassifier(model, draws=2).predict(TEXTS).classes) == 60


@pytest.mark.backend
def test_generators_of_texts_or_of_tokens_feed_fit_evaluate_and_predict():
    task = bert()
    model = untrained(task, prior_scale=1e-9)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.0), loss)
    logits = task.predict(TEXTS, verbose=0)
    expected = pytest.approx(float(loss(LABELS, logits)), rel=1e-4)

    def batches(prepare):
        return ((prepare(TEXTS[i : i + 20]), LABELS[i : i + 20]) for i in (0, 20, 40))

    for prepare in (list, task.preprocessor):
        fitted = model.fit(batches(prepare), validation_data=batches(prepare), verbose=0)
        assert fitted.history["val_loss"][0] == expected
        assert model.evaluate(batches(prepare), verbose=0) == expected
        np.testing.assert_allclose(model.predict(batches(prepare), verbose=0), logits, atol=1e-5)
    assert model.record.facts.unseen_training


def test_hold_out_bounds_on_a_task_cover_its_error_on_all_texts():
    """The population is small enough for `predict` to give the true error."""
    task, (texts, labels) = lively(bert()), reviews(2000)
    truth, generator = errors(task, texts, labels), np.random.default_rng(0)
    samples = generator.integers(2000, size=(24, 40))
    bounds = [
        kpb.holdout_bound(task, [texts[i] for i in rows], labels[rows], delta=0.2).bound
        for rows in samples
    ]
    assert np.sum(np.array(bounds) < truth) <= stats.binom.ppf(0.99, len(bounds), 0.2)
    assert np.mean(bounds) < truth + 0.15


def test_validation_images_are_preprocessed_once():
    task, (x, y) = vit(), pictures(40)
    model = untrained(task, prior_scale=1e-9)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.0), loss)
    expected = pytest.approx(float(loss(y[30:], task.predict(x[30:], verbose=0))), rel=1e-4)
    for options in ({"validation_split": 0.25}, {"validation_data": (x[30:], y[30:])}):
        assert model.fit(x, y, verbose=0, **options).history["val_loss"][0] == expected
    assert model.evaluate(x[30:], y[30:], verbose=0) == expected
    model.reset_metrics()
    assert model.test_on_batch(x[30:], y[30:]) == expected


def test_pairs_of_texts():
    task, pairs = bert(), (TEXTS, TEXTS[::-1])
    found = kpb.holdout_bound(task, pairs, LABELS, loss="expected_error")
    right = keras.ops.softmax(task.predict(pairs, verbose=0))
    assert found.empirical_risk == pytest.approx(
        1 - np.asarray(right)[np.arange(60), LABELS].mean()
    )


def test_rows_are_compared_raw_and_as_tokens():
    """`split` has no tokenizer, so two texts with the same tokens may land on either side."""
    texts = [f"good unknown{number}" for number in range(60)]
    first, second = kpb.split(texts, LABELS)
    model = kpb.make_stochastic(bert(), prior_data=first)
    with pytest.raises(kpb.CertificationError, match="Only 0 of the 30 rows are left"):
        certify(model, *second)
    assert certify(model, *second, duplicates="natural").n == 30
    with pytest.raises(kpb.CertificationError, match="have inputs that the prior saw"):
        certify(model, texts, LABELS)
    with pytest.raises(kpb.CertificationError, match="were one array"):
        certify(model, dict(bert().preprocessor(first[0])), first[1])


def test_tokens_made_by_hand_narrow_the_statement():
    task = bert()
    raw = kpb.holdout_bound(task, TEXTS, LABELS)
    tokens = kpb.holdout_bound(task, dict(task.preprocessor(TEXTS)), LABELS)
    assert tokens.bound == raw.bound
    assert "tokenized exactly as these were" in " ".join(str(tokens).split())
    assert "tokenized exactly" not in " ".join(str(raw).split())


def shorten(task):
    task.preprocessor.sequence_length = 3


def detach(task):
    task.preprocessor = None


def reorder(task):
    tokenizer = task.preprocessor.tokenizer
    tokenizer.set_vocabulary([*tokenizer.vocabulary[:5], *tokenizer.vocabulary[5:][::-1]])


def lowercase(task):
    task.preprocessor = bert(lowercase=True).preprocessor


@pytest.mark.parametrize("change", [shorten, detach, reorder, lowercase])
def test_the_preprocessor_is_part_of_what_is_certified(change, tmp_path):
    task = bert()
    model = kpb.add_lora(task, prior_source="pretrained")
    drawn = certify(model, TEXTS, LABELS, predictor="draw")
    plain = kpb.holdout_bound(task, TEXTS, LABELS)
    kpb.save_adapters(model, tmp_path / "adapters.npz")
    change(task)
    assert model.digest() != drawn.digests["model"]
    assert "preprocessor" in kpb.verify(plain, task).problems[0]
    assert not kpb.verify(drawn, model)
    for call in (
        lambda: kpb.audit(model),
        lambda: kpb.export(model, drawn),
        lambda: kpb.load_adapters(task, tmp_path / "adapters.npz"),
    ):
        with pytest.raises(kpb.CertificationError, match="preprocessor"):
            call()


def test_an_earlier_bound_with_another_preprocessor_is_not_carried_over():
    task = bert()
    earlier = kpb.holdout_bound(task, *reviews(60, seed=1), delta=0.01)
    shorten(task)
    with pytest.raises(kpb.CertificationError, match="`previous` is not for the predictor"):
        certify(
            kpb.make_stochastic(task, prior_source="pretrained"),
            TEXTS,
            LABELS,
            previous=earlier,
            duplicates="natural",
        )


def test_a_preprocessor_attached_later_is_refused():
    task = vit()
    preprocessor, task.preprocessor = task.preprocessor, None
    model, (x, y) = kpb.add_lora(task, prior_source="pretrained"), pictures(20)
    x = np.asarray(preprocessor(x))
    certificate = certify(model, x, y, predictor="draw")
    task.preprocessor = preprocessor
    for call in (
        lambda: certify(model, x, y),
        lambda: kpb.holdout_bound(model, x + 1e-2, y, predictor="mean"),
        lambda: kpb.export(model, certificate),
    ):
        with pytest.raises(kpb.CertificationError, match="preprocessor"):
            call()
    assert not kpb.verify(certificate, model)
    task.preprocessor = None
    assert kpb.export(model, certificate).preprocessor is None


def test_a_preprocessor_that_was_replaced_before_conversion_is_exported():
    task = bert()
    task.preprocessor = bert(lowercase=True).preprocessor
    model = untrained(task)
    certificate = certify(model, TEXTS, LABELS, predictor="draw")
    assert kpb.verify(certificate, kpb.export(model, certificate), TEXTS, LABELS)


def test_settings_that_saving_would_change_are_refused():
    pairs, images = bert(), vit()
    pairs.predict(TEXTS[:1])
    pairs.preprocessor.truncate = "waterfall"  # Its packer has read the earlier one.
    images.preprocessor.image_converter.crop_to_aspect_ratio = False
    for task, rows in [(pairs, ((TEXTS, TEXTS), LABELS)), (images, pictures(20))]:
        with pytest.raises(kpb.CertificationError, match="once it is saved or exported"):
            kpb.holdout_bound(task, *rows)


def test_users_code_in_a_preprocessor_is_identified_by_its_outputs():
    def scaled_by(factor):
        scale = keras.layers.Lambda(lambda images: tf.cast(images, "float32") * factor)
        preprocessor = keras.layers.Pipeline([keras.layers.Resizing(8, 8), scale])
        keras.utils.set_random_seed(0)
        return keras_hub.models.ViTImageClassifier(vit().backbone, 2, preprocessor)

    certificate = kpb.holdout_bound(scaled_by(1 / 255), *pictures(20))
    assert kpb.verify(certificate, scaled_by(1 / 255))
    assert "preprocessor" in kpb.verify(certificate, scaled_by(1)).problems[0]


@pytest.mark.backend
@pytest.mark.parametrize("name", ["adapted", "converted"])
def test_a_format_1_task_that_was_stored_after_its_preprocessor_ran(name):
    folder = ROOT / "tests" / "stored_tasks" / "format_1"
    certificate = kpb.Certificate.load(folder / f"{name}.json")
    model = keras.saving.load_model(folder / f"{name}.keras")
    task = getattr(model.network, "base", model.network)
    texts, labels = reviews(40)
    tokens = {key: np.asarray(value) for key, value in task.preprocessor(texts).items()}
    task.preprocessor = None
    assert kpb.verify(certificate, model, tokens, labels)
    shipped = kpb.export(model, certificate)
    assert errors(shipped, tokens, labels) == pytest.approx(certificate.empirical_risk)
    if name == "adapted":
        task = keras.saving.load_model(folder / "adapted.keras").network.base
        assert kpb.load_adapters(task, folder / "adapters.npz").digest() == model.digest()


def test_a_format_1_model_goes_on_without_its_preprocessor():
    task, (x, y) = vit(), pictures(20)
    x = x.astype("float32")
    model, prepared = kpb.add_lora(task, prior_source="pretrained"), task.preprocessor(x)
    model.record.facts.preprocessor = ""
    np.testing.assert_allclose(model.predict(prepared), task.predict(x), atol=1e-5)
    with pytest.raises(kpb.CertificationError, match="or the model is from release"):
        certify(model, prepared, y)
    task.preprocessor = None
    assert certify(model, prepared, y).n == 20


class Centred(keras.layers.Layer):
    def call(self, images):
        images = tf.cast(images, "float32")
        return images - tf.reduce_mean(images, axis=0)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (keras.layers.RandomFlip, "is random"),
        (Centred, "depends on the rest of its batch"),
        (lambda: keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Dense(3)]), "trainable"),
        (lambda: np.sqrt, "no Keras layer"),
    ],
)
def test_a_preprocessor_must_be_a_fixed_function_of_one_row(step, cause):
    task, (x, y) = vit(), pictures(20)
    task.preprocessor = step()
    with pytest.raises(ValueError, match=cause):
        kpb.holdout_bound(task, x[:, :8, :8], y)


def test_a_task_with_a_predict_of_its_own_is_tried_on_raw_rows():
    class Contrary(keras_hub.models.BertTextClassifier):
        sign = 1

        def predict(self, *args, **kwargs):
            return self.sign * super().predict(*args, **kwargs)

    task = Contrary(bert().backbone, 2, bert().preprocessor)
    found = kpb.holdout_bound(task, TEXTS, LABELS)
    assert found.empirical_risk == pytest.approx(errors(task, TEXTS, LABELS))
    task.sign = -1
    with pytest.raises(kpb.CertificationError, match="differs from its `call`"):
        kpb.holdout_bound(task, TEXTS, LABELS)


def test_bad_calls_name_their_cause():
    with pytest.raises(ValueError, match="preprocessor cannot take rows of float64"):
        kpb.holdout_bound(bert(), np.ones((60, 4)), LABELS)
    with pytest.raises(kpb.CertificationError, match="attack the preprocessed rows"):
        kpb.holdout_bound(vit(), *pictures(20), attack=kpb.PGD(1.0))
    with pytest.raises(ValueError, match="Only a keras-hub `CausalLM` can generate"):
        untrained(bert()).generate("good")


@pytest.mark.backend
def test_an_int8_base_learns_and_its_export_is_what_was_measured(tmp_path):
    task, (x, y) = lively(bert()), reviews(300)
    task.predict(x[:1])  # Keras quantizes only once the tokenizer has run.
    task.quantize("int8")
    model = compiled(kpb.add_lora(task, prior_source="pretrained"), 10**5)
    assert model.network.settings["merges_draws"]
    np.testing.assert_allclose(model.predict(x[:9]), task.predict(x[:9]), atol=1e-5)
    model.fit(x, y, epochs=8, verbose=0)
    certificate = certify(model, x, y, predictor="draw", loss="expected_error")
    kpb.export(model, certificate).save(tmp_path / "task.keras")
    shipped = keras.saving.load_model(tmp_path / "task.keras")
    assert [w.dtype for w in shipped.weights] == [w.dtype for w in task.weights]
    right = np.asarray(keras.ops.softmax(shipped.predict(x)))[np.arange(300), y]
    assert 1 - right.mean() == pytest.approx(certificate.empirical_risk, abs=1e-3)
    assert certificate.empirical_risk < 0.2

    for _ in range(2):  # Keras itself cannot save a quantized Task once it has loaded it.
        model.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras")
    fresh = [f"{text} bad bad" for text in x[:20]], y[:20]
    mean = kpb.export(model, kpb.holdout_bound(model, *fresh, predictor="mean"))
    np.testing.assert_allclose(model.predict(fresh[0]), mean.predict(fresh[0]), rtol=1e-3)


def test_digests_of_preprocessors_are_the_same_in_another_process(tmp_path):
    from keras_pacbayes.models.digests import preprocessor_digest

    tasks = [bert(), vit(), hub_tasks.gpt2(), hub_tasks.gemma()]
    paths = [tmp_path / f"{number}.keras" for number in range(len(tasks))]
    for task, path in zip(tasks, paths, strict=True):
        task.save(path)
    code = (
        "import sys, keras, keras_hub\n"
        "from keras_pacbayes.models.digests import preprocessor_digest\n"
        "print(*(preprocessor_digest(keras.saving.load_model(p)) for p in sys.argv[1:]))"
    )
    assert run_python(code, *paths).stdout.split() == list(map(preprocessor_digest, tasks))


def test_a_regression_task_is_exported_with_its_clipping(tmp_path):
    task = keras_hub.models.BertTextClassifier(bert().backbone, 1, bert().preprocessor)
    model = move_posterior(kpb.add_lora(task, prior_source="pretrained"))
    targets = LABELS + 2.0
    certificate = certify(
        model, TEXTS, targets, predictor="draw", loss=kpb.losses.SquaredError(2, 3)
    )
    kpb.export(model, certificate).save(tmp_path / "task.keras")
    code = (
        "import sys, keras, keras_pacbayes\n"
        "print(*keras.saving.load_model(sys.argv[1]).predict(sys.argv[2:], verbose=0)[:, 0])"
    )
    predicted = np.array(run_python(code, tmp_path / "task.keras", *TEXTS).stdout.split(), float)
    assert np.mean((predicted - targets) ** 2) == pytest.approx(certificate.empirical_risk)
