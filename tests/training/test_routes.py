"""Which bound `fit_and_certify` gives, and for which model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import stats
from support import mlp
from support_numpy import blobs

import keras_pacbayes as kpb
from keras_pacbayes.data.splitting import split_rows
from keras_pacbayes.guarantees import planning
from keras_pacbayes.training import one_call, prior
from keras_pacbayes.training.recipe import Recipe

NAMES = np.array(["ant", "bee", "cat"])


def fitted(network, *data, source="untrained", **options):
    return kpb.fit_and_certify(
        network, *data, prior_source=source, **{"epochs": 20, "verbose": False, **options}
    )


def upper(errors, count, delta=0.05):
    return stats.binomtest(int(errors), count, alternative="less").proportion_ci(1 - delta).high


@pytest.mark.slow
@pytest.mark.backend
@pytest.mark.parametrize("predictor", ["mean", "draw"])
def test_the_bound_is_scipys_on_the_held_out_rows(predictor):
    x, y = blobs(300)
    model, certificate = fitted(mlp(), x, y, predictor=predictor)
    x1, y1 = kpb.split(x, y, certificate.terms["prior_fraction"])[1]
    errors = np.sum(kpb.export(model, certificate).predict(x1, verbose=0).argmax(1) != y1)
    assert certificate.bound == pytest.approx(upper(errors, len(y1)))
    assert kpb.verify(certificate, model, x, y)
    for each in (model, kpb.export(model, certificate)):
        found = kpb.certify_metrics(each, x, y)
        assert found["error"].bound == certificate.bound
        assert kpb.verify(found, each, x, y)


@pytest.mark.slow
def test_class_names_reach_every_statement_and_survive_saving(tmp_path):
    x, y = blobs(300)
    model, certificate = fitted(mlp(), x, list(NAMES[y]))
    model.save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    assert kpb.verify(certificate, model, x, NAMES[y])

    rule = kpb.SelectiveClassifier.from_certificate(model, certificate, 0.9)
    assert rule.guarantee.delta == certificate.delta

    per_class = kpb.certify_per_class(model, x, NAMES[y])
    assert "whose true class is 'bee'" in str(per_class["bee"])
    assert sum(each.n for each in per_class.values()) == certificate.n
    assert {each.method for each in per_class.values()} == {"clopper-pearson"}
    assert kpb.verify(per_class["bee"], model, x, NAMES[y])

    found = kpb.certify_metrics(model, x, NAMES[y], "f1", slices={"odd": np.arange(300) % 2})
    assert found.n == certificate.n
    assert "F1 score for class 'cat' on new data where odd is '1'" in str(
        found["f1", "cat", "odd", 1]
    )
    with pytest.raises(kpb.CertificationError, match="the network trained on"):
        kpb.certify_metrics(model, x[::-1], NAMES[y][::-1])


@pytest.mark.slow
@pytest.mark.parametrize("fraction", [None, 0])
def test_a_dataset_with_names_for_labels(fraction):
    x, y = blobs(200)
    dataset = tf.data.Dataset.from_tensor_slices((x, NAMES[y])).batch(20)
    _, found = fitted(mlp(), dataset, class_names=NAMES, prior_fraction=fraction, epochs=2)
    assert found.class_names == list(NAMES)


@pytest.mark.slow
def test_later_metrics_keep_the_draw_and_the_attempts_but_not_a_retrained_exports_split():
    x, y = blobs()
    model, certificate = fitted(mlp(), x, y, predictor="draw", attempts=10, epochs=1)
    assert kpb.certify_metrics(model, x, y)["error"].bound == certificate.bound
    assert kpb.certify_metrics(model, x, y, attempts=2).delta_spent["metrics"] == 0.05 / 20
    assert kpb.certify_per_class(model, x, y, predictor="draw")[0].delta_spent[
        "holdout"
    ] == pytest.approx(0.05 / 30)
    exported = kpb.export(model, certificate)
    assert kpb.verify(kpb.certify_metrics(model, *blobs(seed=1)), exported)

    exported.layers[0].bias.assign(np.ones(3))
    with pytest.raises(kpb.CertificationError, match="the network trained on"):
        kpb.certify_metrics(exported, x, y)
    exported.trainable = False
    with pytest.raises(kpb.CertificationError, match="the prior saw"):
        fitted(mlp(exported, layers.Normalization()), x, y, source="pretrained")


@pytest.mark.slow
def test_a_vote_still_trains_its_posterior():
    model, certificate = fitted(mlp(), *blobs(), predictor="vote")
    assert (certificate.method, model.kl() > 0) == ("mixture", True)


def test_more_rows_train_from_scratch_and_enough_are_left():
    sizes = [20, 200, 5000, 60_000]
    scratch, tuned = (
        [planning.default_prior_fraction(None, n, new, False) for n in sizes]
        for new in (True, False)
    )
    assert scratch == sorted(scratch)
    assert all(0.5 < low <= high for low, high in zip(tuned, scratch, strict=True))
    assert scratch[-1] > 0.8
    assert all(
        n - round(n * planning.default_prior_fraction(None, n, True, True)) >= 8
        for n in range(20, 40)
    )


@pytest.mark.slow
@pytest.mark.backend
def test_with_unlabelled_rows_a_plain_model_trains_on_all_labels(monkeypatch):
    sizes, run = [], prior.Training.run
    monkeypatch.setattr(
        prior.Training,
        "run",
        lambda t, *a: (sizes.append(len(np.unique(t.rows.x, axis=0))), run(t, *a)),
    )
    (x, y), fresh, (x_test, y_test) = blobs(300), blobs(1000, seed=1)[0], blobs(3000, seed=2)
    model, certificate = fitted(mlp(), x, NAMES[y], unlabelled=fresh, epochs=100)
    assert (type(model), sizes, certificate.delta) == (keras.Sequential, [210, 300], 0.05)
    assert np.mean(model.predict(x_test, verbose=0).argmax(1) != y_test) < certificate.bound < 0.2
    assert kpb.verify(certificate, model, fresh)
    with pytest.raises(kpb.CertificationError, match="300 of the 300"):
        kpb.certify_metrics(model, x, NAMES[y])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unlabelled": blobs()[0][:50]}, "In `unlabelled`: 50 of the 50"),
        ({"unlabelled": np.ones((9, 5))}, "cannot run on `unlabelled`"),
        ({"loss": "brier"}, "Only the error rate"),
        ({"groups": np.arange(200)}, "Pass `unlabelled_groups`"),
        ({"predictor": "draw"}, "Leave `predictor` out"),
        ({"prior_fraction": 0}, "need a split"),
        ({"class_names": ["a", "b"]}, "has 3 classes"),
    ],
)
def test_refusals_come_before_any_training(options, message, monkeypatch):
    monkeypatch.delattr(prior.Training, "run")
    with pytest.raises(ValueError, match=message):
        fitted(mlp(), *blobs(), **{"unlabelled": blobs(seed=1)[0], **options})


@pytest.mark.slow
def test_coverage_of_the_whole_call_with_a_learner_that_memorises(monkeypatch):
    """Labels are random, so every model's risk is a half. Any leak would show as a false bound."""

    def memorise(training, model, verbose):
        kernel = np.linalg.lstsq(training.rows.x, 2.0 * training.rows.y - 1)[0]
        model.set_weights([kernel[:, None]])

    def failures(trials):
        count = 0
        for seed in range(trials):
            random = np.random.default_rng(seed)
            x, y = random.normal(size=(60, 80)).astype("float32"), random.integers(2, size=60)
            network = keras.Sequential([keras.Input((80,)), layers.Dense(1, use_bias=False)])
            network.set_weights([random.normal(size=(80, 1))])
            count += fitted(network, x, y, source="pretrained", delta=0.3, epochs=1)[1].bound < 0.5
        return count

    monkeypatch.setattr(prior.Training, "run", memorise)
    assert failures(30) <= 0.3 * 30

    training, split, everything = Recipe.training, split_rows, []
    monkeypatch.setattr(one_call, "split_rows", lambda *a: everything.append(a[0]) or split(*a))
    monkeypatch.setattr(Recipe, "training", lambda self, _, *a: training(self, everything[-1], *a))
    assert failures(3) == 3


@pytest.mark.slow
def test_coverage_of_the_model_that_trains_on_all_labels(monkeypatch):
    """The first model is always right, and training on all rows ruins 30% of the answers."""

    def learn(training, model, verbose):
        cut = 0.8 if training.size == 200 else 0.5
        model.set_weights([np.ones((1, 1)), np.full(1, -cut)])

    def failures(trials):
        count = 0
        for seed in range(trials):
            x, fresh = np.split(np.random.default_rng(seed).random((240, 1), "float32"), [200])
            network = mlp(classes=1, features=1)
            found = fitted(network, x, x[:, 0] > 0.5, unlabelled=fresh, delta=0.3, epochs=1)[1]
            assert found.terms["distance"] > 0
            count += found.bound < 0.3
        return count

    monkeypatch.setattr(prior.Training, "run", learn)
    assert failures(15) <= 0.3 * 15
    monkeypatch.setattr(kpb.bounds.sampling, "clopper_pearson", lambda k, n, _: k / n)
    assert failures(15) > 0.3 * 15
