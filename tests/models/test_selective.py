import functools
import json
import random
import secrets

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import stats
from scipy.special import expit, softmax
from support import certify, compiled, linear, mlp, move_posterior, tensorflow_only, untrained
from support_numpy import blobs

import keras_pacbayes as kpb
from keras_pacbayes import DriftMonitor, SelectiveClassifier
from keras_pacbayes.bounds import sampling
from keras_pacbayes.data.splitting import private_seed
from keras_pacbayes.models.predictors import exact_draw
from keras_pacbayes.models.runner import Evaluator


@pytest.fixture(autouse=True)
def _seeded_new_draws(monkeypatch):
    monkeypatch.setattr(secrets, "randbits", random.Random(1).getrandbits)


for_error = functools.partial(SelectiveClassifier.for_error, held_out=True)
calibrate = functools.partial(DriftMonitor.calibrate, held_out=True)


def calibrated(rows, seed, shape=(1,), spread=4):
    """Each input is the logit of its own label."""
    generator = np.random.default_rng(seed)
    x = generator.normal(0, spread, (rows, *shape)).astype("float32")
    return x, generator.random(x.shape[:-1]) < expit(x[..., 0])


def identity(shape=(1,)):
    network = keras.Sequential([keras.Input(shape), layers.Dense(1, use_bias=False)])
    network.set_weights([np.ones((1, 1))])
    return network


def true_rates(threshold, spread=4):
    logits = stats.norm.ppf(np.linspace(0, 1, 200_001)[1:-1], scale=spread)
    risk = expit(-np.abs(logits))
    return np.mean(risk > threshold), risk[risk <= threshold].mean()


@pytest.mark.backend
def test_the_three_scores_against_numpy():
    (x, _), model = blobs(30), move_posterior(untrained(prior_scale=0.5), 0.2)
    seed = private_seed("classifier", 3) % 2**53
    draws = [exact_draw(model, seed, number) for number in range(7)]
    logits = np.stack([x @ kernel + bias for (kernel, bias), _ in draws])
    ballots = np.eye(3)[logits.argmax(-1)]
    shares = {
        "confidence": softmax(logits, axis=-1).mean(axis=0),
        "vote": ballots.mean(axis=0),
        "importance": np.tensordot(softmax([-draw.log_ratio for draw in draws]), ballots, 1),
    }
    for score, expected in shares.items():
        classifier = SelectiveClassifier(model, score=score, draws=7, seed=3, threshold=0.3)
        found = classifier.predict(x, batch_size=16)
        np.testing.assert_array_equal(found.classes, expected.argmax(-1))
        np.testing.assert_allclose(found.risk, 1 - expected.max(-1), atol=1e-5)
        np.testing.assert_array_equal(found.abstain, found.risk > 0.3)
        assert 0 < found.abstain.mean() < 1


def test_a_declared_decision_threshold_is_used():
    x = np.array([[0.5], [2.0]], "float32")
    found = SelectiveClassifier(identity(), loss=kpb.losses.ZeroOne(0.8)).predict(x)
    assert found.classes.tolist() == [0, 1]
    np.testing.assert_allclose(found.risk, [expit(0.5), expit(-2)])


def test_coverage_for_a_target_error():
    network = identity()
    for seed in range(6):
        x, y = calibrated(3000, seed)
        classifier = for_error(network, x, y, error=0.05)
        proved, (rejected, error) = classifier.guarantee, true_rates(classifier.threshold)
        assert 0.02 < error < proved.error <= 0.05
        assert rejected < proved.rejection_rate < 0.6
    found = classifier.predict(x)
    kept, wrong = np.sum(~found.abstain), np.sum(~found.abstain & (found.classes != y))
    assert stats.beta.isf(0.045 / 101, wrong + 1, kept - wrong) > 0.05  # A union would fail here.
    assert "of the others are wrong" in str(proved)
    with pytest.raises(kpb.CertificationError, match=r"No threshold certifies.*lowest"):
        for_error(network, x, y, error=0.001)


def test_copies_and_groups_do_not_add_evidence():
    network, (x, y) = identity(), calibrated(600, 0)
    once = for_error(network, x, y, error=0.15)
    x, y = np.repeat(x, 9, axis=0), np.repeat(y, 9)
    shuffled = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(9999).batch(500)
    jittered = x + np.arange(len(x), dtype="float32")[:, None] * 1e-6
    for rows, groups in [
        ((x, y), None),
        ((shuffled,), None),
        ((jittered, y), np.arange(5400) // 9),
    ]:
        found = for_error(network, *rows, error=0.15, groups=groups)
        assert found.guarantee.n == 600
        assert found.threshold <= once.threshold


def test_segmentation_counts_images_and_skips_the_ignored_label():
    network, (x, y) = identity((6, 6, 1)), calibrated(500, 0, (6, 6, 1))
    y = y.astype(int)
    y[:, 0] = 255
    loss = kpb.losses.ZeroOne(ignore_label=255)
    classifier = for_error(network, x, y, error=0.06, loss=loss)
    rejected, error = true_rates(classifier.threshold)
    assert classifier.predict(x).abstain.shape == (500, 6, 6)
    assert classifier.guarantee.n == 500
    assert 0.02 < error < classifier.guarantee.error <= 0.06
    assert rejected < classifier.guarantee.rejection_rate


@pytest.mark.parametrize(
    ("loss", "score"), [("zero_one", "vote"), ("expected_error", "confidence")]
)
def test_equation_4(loss, score):
    model, (x, y) = linear([1.0], 0.45), calibrated(4000, 0, spread=30)
    c = certify(model, x, y, loss=loss)
    classifier = SelectiveClassifier.from_certificate(model, c, 0.3, draws=8)
    assert classifier.threshold == pytest.approx(c.bound / 0.3)
    assert classifier.guarantee.error == pytest.approx(c.bound / (1 - classifier.threshold))
    assert classifier._scorer.score == score
    x, y = calibrated(300, 1, spread=30)
    calls = [classifier.predict(x) for _ in range(40)]
    assert len({call.risk.tobytes() for call in calls}) > 1
    kept = ~np.array([call.abstain for call in calls])
    wrong = np.array([call.classes != y for call in calls])
    assert 1 - kept.mean() <= 0.3
    assert wrong[kept].mean() <= classifier.guarantee.error
    with pytest.raises(kpb.CertificationError, match="below the certificate"):
        SelectiveClassifier.from_certificate(model, c, 0.01)
    with pytest.raises(kpb.CertificationError, match="not the one that was certified"):
        SelectiveClassifier.from_certificate(move_posterior(model), c, 0.3)


def test_thresholds_need_fresh_rows():
    seen, trained, certified = (blobs(60, seed) for seed in range(3))
    model = compiled(kpb.make_stochastic(mlp(), prior_data=seen), 60)
    model.fit(*trained, verbose=0)
    certify(model, *certified)
    for x, y in (seen, trained, certified):
        with pytest.raises(kpb.CertificationError, match="set aside"):
            for_error(model, x, y, error=0.9)
        with pytest.raises(kpb.CertificationError, match="set aside"):
            calibrate(model, x)
    with pytest.raises(kpb.CertificationError, match="trained_on"):
        for_error(mlp(), *seen, error=0.9, trained_on=seen)


@pytest.mark.backend
@pytest.mark.backend
@pytest.mark.parametrize(
    "change",
    [
        lambda network: network.layers[-1].bias.assign(np.array([0, 1e-30, 0])),
        lambda network: setattr(network.layers[0], "bin_boundaries", [0.0, 2.0]),
    ],
)
def test_later_calls_hash_nothing_and_still_see_any_change(change, monkeypatch):
    network, x = mlp(keras.layers.Discretization([0.0, 1.0])), np.ones((1, 4))
    classifier = SelectiveClassifier(network)
    classifier.predict(x)
    classifier.predict(x)
    with monkeypatch.context() as patch:
        patch.delattr("keras_pacbayes.models.scorer.digest_of")
        classifier.predict(x)
    change(network)
    with pytest.raises(kpb.CertificationError, match="have changed"):
        classifier.predict(x)


@tensorflow_only
def test_a_new_vocabulary_is_a_change():
    lookup = keras.layers.IntegerLookup(vocabulary=[5, 6])
    network = keras.Sequential([keras.Input((1,), dtype="int64"), lookup, keras.layers.Dense(2)])
    classifier = SelectiveClassifier(network)
    for _ in range(2):
        classifier.predict(np.array([[5]]))
    lookup.set_vocabulary([6, 5])
    with pytest.raises(kpb.CertificationError, match="have changed"):
        classifier.predict(np.array([[5]]))


def test_a_classifier_is_bound_to_its_weights_and_survives_saving(tmp_path):
    model, (x, y) = linear([1.0], 0.2), calibrated(1000, 0)
    classifier = for_error(model, x, y, error=0.1, draws=4)
    classifier.save(tmp_path / "rule.json")
    loaded = SelectiveClassifier.load(tmp_path / "rule.json", model)
    assert (loaded.guarantee, loaded.threshold) == (classifier.guarantee, classifier.threshold)
    np.testing.assert_array_equal(loaded.predict(x).risk, classifier.predict(x).risk)
    move_posterior(model)
    with pytest.raises(kpb.CertificationError, match="have changed"):
        classifier.predict(x)
    with pytest.raises(kpb.CertificationError, match="other weights"):
        SelectiveClassifier.load(tmp_path / "rule.json", model)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SelectiveClassifier(mlp(), score="vote"), "no draws"),
        (lambda: SelectiveClassifier(mlp(), threshold=2), "`threshold`"),
        (lambda: SelectiveClassifier(mlp()).predict(np.ones((2, 5))), "cannot run on `x`"),
        (lambda: SelectiveClassifier(mlp()).predict(np.full((2, 4), np.nan)), "NaN"),
        (lambda: SelectiveClassifier(mlp(), loss="dice").predict(np.ones((2, 4))), "error rate"),
        (lambda: for_error(mlp(), *blobs(), error=5), "`error`"),
        (lambda: for_error(mlp(), *blobs(), error=0.5, seed=None), "fixed set"),
        (lambda: DriftMonitor(SelectiveClassifier(mlp()), 0.01), "with a guarantee"),
        (lambda: calibrate(mlp(), blobs(20)[0]), "Add rows"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.fixture
def monitor():
    return calibrate(identity(), calibrated(2000, 0)[0])


def test_the_monitor_is_quiet_then_alarms_and_resumes_from_a_file(monitor, tmp_path):
    assert true_rates(monitor.classifier.threshold)[0] < monitor.classifier.guarantee.rejection_rate
    assert not monitor.update(calibrated(20_000, 1)[0])
    drift = calibrated(200, 2, spread=0.4)[0]
    assert not monitor.update(drift[:5])
    monitor.save(tmp_path / "monitor.json")
    resumed = DriftMonitor.load(tmp_path / "monitor.json", identity())
    assert monitor.update(drift[5:])
    for row in drift[5:60]:
        resumed.update(row[None])
    assert 20_005 < resumed.alarm_at == monitor.alarm_at < 20_060
    assert monitor.predictions.abstain.shape == (195,)
    assert monitor.update(calibrated(500, 3)[0])
    monitor.reset()
    assert not monitor.update(calibrated(500, 4)[0])
    assert monitor.seen == 21_200


@pytest.mark.parametrize("false_alarm", [0.0051, 0.01, 0.5])
def test_the_alarm_leaves_room_for_the_calibrations_delta(monitor, false_alarm):
    watching = DriftMonitor(monitor.classifier, false_alarm, horizon=1)
    watching.update(np.zeros((20, 1)))
    gains = 1 + sampling.BETS * (1 / monitor.classifier.guarantee.rejection_rate - 1)
    wealth = [
        np.mean(sum(gains ** (seen - t) / ((t + 1) * (t + 2)) for t in range(seen)))
        for seen in range(1, 21)
    ]
    assert watching.alarm_at == 1 + np.argmax(np.array(wealth) >= 1 / (false_alarm - 0.005))


def test_a_bad_batch_leaves_the_monitor_as_it_was(monitor):
    for x, groups in [([[0.0], [np.nan]], None), ([[0.0]], [1])]:
        with pytest.raises(ValueError, match=r"NaN|`groups`"):
            monitor.update(np.array(x), groups)
    assert monitor.seen == 0
    with pytest.raises(kpb.CertificationError, match=r"must exceed 0\.005"):
        DriftMonitor(monitor.classifier, 0.005)


def test_a_burst_from_one_group_is_one_observation():
    x = calibrated(4000, 0)[0]
    monitor = calibrate(identity(), x, groups=np.arange(4000) // 2)
    assert not monitor.update(np.zeros((300, 1)), groups=np.zeros(300))
    assert monitor.update(np.zeros((300, 1)), groups=np.arange(300))
    assert monitor.seen == 301


@pytest.mark.backend
def test_under_equation_4_every_input_of_a_batch_gets_its_own_draws():
    model, (x, y) = linear([1.0], 0.7), calibrated(2000, 0, spread=30)
    classifier = SelectiveClassifier.from_certificate(model, certify(model, x, y), 0.6, draws=8)
    monitor = DriftMonitor(classifier, 0.06)
    monitor.update(np.ones((40, 1)))
    assert len(np.unique(monitor.predictions.risk)) > 1


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [
        ("state", "seen", -1),
        ("state", "log_wealth", [0.0]),
        ("rule", "draws", "many"),
        ("guarantee", "rejection_rate", 0),
    ],
)
def test_a_damaged_monitor_file(monitor, tmp_path, part, key, value):
    path = tmp_path / "monitor.json"
    monitor.save(path)
    content = json.loads(path.read_text())
    content[part][key] = value
    path.write_text(json.dumps(content))
    with pytest.raises(ValueError, match=f"invalid entry, '{key}'"):
        DriftMonitor.load(path, identity())


def test_a_short_list_of_rows():
    classifier, (x, _) = SelectiveClassifier(mlp()), blobs(3)
    for rows in (1, 3):
        expected = classifier.predict(x[:rows]).risk
        np.testing.assert_array_equal(classifier.predict(list(x[:rows])).risk, expected)


def test_scoring_in_small_pieces_changes_nothing(monkeypatch):
    model, (x, y) = linear([1.0], 0.2), calibrated(1000, 0)
    whole = for_error(model, x, y, error=0.1, draws=2)
    risks = whole.predict(x).risk
    monkeypatch.setattr("keras_pacbayes.models.scorer._OUTPUTS_PER_PIECE", 300)
    pieces = for_error(model, x, y, error=0.1, draws=2)
    assert (pieces.guarantee, pieces.threshold) == (whole.guarantee, whole.threshold)
    np.testing.assert_allclose(pieces.predict(x).risk, risks, atol=1e-6)


def test_a_model_that_is_never_sure_is_told_so():
    with pytest.raises(kpb.CertificationError, match="100% of its predictions a risk above"):
        calibrate(mlp(classes=1000), blobs(300)[0])


@pytest.mark.parametrize("outputs", [1, 2, 3, 10])
def test_the_threshold_lies_below_the_highest_possible_risk(outputs):
    network = keras.Sequential([keras.Input((4,)), layers.Dense(outputs, use_bias=False)])
    x = np.random.default_rng(0).normal(size=(2000, 4)) / (4 if outputs < 10 else 2)
    monitor = calibrate(network, x[:1000])
    assert monitor.classifier.threshold < 1 - 1 / max(outputs, 2)
    assert (monitor.update(x[1000:]), monitor.update(x[1000:1100] / 1000)) == (False, True)


@pytest.mark.parametrize("score", ["vote", "importance"])
def test_tied_votes_never_get_a_threshold_that_nothing_exceeds(score):
    # Four coins tie 3 times in 8, at a risk of 0.5, which is the highest between two classes.
    model = untrained(keras.Sequential([keras.Input((8,)), layers.Dense(1)]), prior_scale=100.0)
    x = np.random.default_rng(0).normal(size=(1000, 8))
    options = {"score": score, "draws": 4, "loss": kpb.losses.ZeroOne(threshold=0.1)}
    with pytest.raises(kpb.CertificationError, match="a risk above the highest threshold"):
        SelectiveClassifier.for_rejection_rate(model, x, rejection_rate=0.1, **options)
    found = SelectiveClassifier.for_rejection_rate(model, x, rejection_rate=0.6, **options)
    assert 0.25 <= found.threshold < 0.5


def test_a_vote_of_one_draw_asks_for_more_draws():
    model = untrained(keras.Sequential([keras.Input((8,)), layers.Dense(3)]))
    x = np.random.default_rng(0).normal(size=(200, 8))
    with pytest.raises(kpb.CertificationError, match="Raise `draws`"):
        SelectiveClassifier.for_rejection_rate(model, x, rejection_rate=0.1, score="vote", draws=1)


def test_a_target_error_takes_the_names_of_classes():
    network, (x, y) = identity(), calibrated(600, 0)
    by_number = for_error(network, x, y, error=0.15)
    for labels, names in ((["no", "yes"], None), (["stay", "leave"], ["stay", "leave"])):
        named = np.array(labels)[y.astype(int)]
        found = for_error(network, x, named, error=0.15, class_names=names)
        assert found.guarantee.error == by_number.guarantee.error


@pytest.mark.backend
@pytest.mark.parametrize("score", ["confidence", "vote", "importance"])
def test_few_rows_get_all_draws_in_one_call_and_the_same_answer(score, monkeypatch):
    model = move_posterior(untrained(mlp(keras.layers.Dense(5, "tanh"))), size=0.1)
    classifier, x = kpb.SelectiveClassifier(model, score=score, draws=8), blobs(100)[0]
    among_many = classifier.predict(x)
    monkeypatch.setattr(Evaluator, "in_batches", None)  # The loop over draws would fail.
    for rows in (1, 3):
        found = classifier.predict(x[:rows])
        np.testing.assert_array_equal(found.classes, among_many.classes[:rows])
        np.testing.assert_allclose(found.risk, among_many.risk[:rows], atol=1e-5)
        np.testing.assert_allclose(found.probabilities, among_many.probabilities[:rows], atol=1e-5)
