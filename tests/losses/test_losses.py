import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

from keras_pacbayes import losses
from keras_pacbayes.losses.resolving import DecisionRule, resolve_loss


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def measure(loss, y, scores, from_logits=True, mask=None):
    resolved = resolve_loss(loss, ["output"], lambda: [from_logits])
    resolved.bind([scores.shape]).read_labels(y)
    return resolved.measure(y, scores.astype("float32"), {} if mask is None else {0: mask})


def test_zero_one_and_cross_entropy(generator):
    logits, y = generator.normal(size=(50, 4)), generator.integers(4, size=50)
    probabilities = softmax(logits, axis=1)
    expected = np.log(0.02 + 0.98 * probabilities[np.arange(50), y]) / np.log(0.02)
    for scores, from_logits in ((logits, True), (probabilities, False)):
        np.testing.assert_array_equal(
            measure("zero_one", y, scores, from_logits), logits.argmax(1) != y
        )
        found = measure(losses.BoundedCrossEntropy(0.02), np.eye(4)[y], scores, from_logits)
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_declared_threshold(generator):
    logits, y = generator.normal(size=(50, 1)), generator.integers(2, size=50)
    expected = (expit(logits[:, 0]) > 0.8) != y
    np.testing.assert_array_equal(measure(losses.ZeroOne(0.8), y, logits), expected)
    np.testing.assert_array_equal(measure(losses.ZeroOne(0.8), y, expit(logits), False), expected)


def test_multi_label(generator):
    logits, y = generator.normal(size=(50, 3)), generator.integers(2, size=(50, 3))
    assert measure("multi_label", y, logits).mean() == pytest.approx(
        metrics.hamming_loss(y, logits > 0)
    )
    exact = measure(losses.MultiLabelError(exact=True), y, logits)
    assert 1 - exact.mean() == pytest.approx(metrics.accuracy_score(y, logits > 0))


@pytest.mark.parametrize("channels", [1, 3])
def test_dice_is_one_minus_f1_per_image(generator, channels):
    logits = generator.normal(size=(6, 5, 5, channels))
    y = generator.integers(max(channels, 2), size=(6, 5, 5))
    y[:, 0] = 255
    predicted, average = (
        (logits.argmax(-1), "macro") if channels > 1 else (logits[..., 0] > 0, "binary")
    )
    expected = [
        1 - metrics.f1_score(true[1:].ravel(), guess[1:].ravel(), average=average)
        for true, guess in zip(y, predicted, strict=True)
    ]
    np.testing.assert_allclose(
        measure(losses.Dice(ignore_label=255), y, logits), expected, atol=1e-6
    )


def test_tokens_are_averaged_within_an_example():
    logits = np.tile([1.0, 0.0], (2, 4, 1))
    y, mask = np.array([[0, 1, -1, -1], [0, 0, 1, 1]]), np.array([[1, 1, 1, 1], [1, 1, 1, 0]], bool)
    found = measure(losses.ZeroOne(ignore_label=-1), y, logits, mask=mask)
    np.testing.assert_allclose(found, [1 / 2, 1 / 3], rtol=1e-6)
    with pytest.raises(ValueError, match="nothing to score"):
        measure(losses.ZeroOne(ignore_label=-1), np.full((2, 4), -1), logits)


@pytest.mark.parametrize("loss", ["zero_one", "bounded_cross_entropy", "multi_label", "dice"])
def test_nan_scores_count_as_the_worst_loss(loss):
    y = np.zeros((2, 3, 2) if loss == "multi_label" else (2, 3))
    np.testing.assert_array_equal(measure(loss, y, np.full((2, 3, 2), np.nan)), 1)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.array([0, 3]), "label 3"),
        (np.array([0, -1]), "label -1"),
        (np.array([0, 0.5]), "label 0.5"),
        (np.array(["cat", "dog"]), "holds text"),
        (np.array([[1, 1, 0], [0, 0, 1]]), "MultiLabelError"),
        (np.array([[0.9, 0.1, 0], [0, 0, 1]]), "ambiguous"),
        (np.eye(2), "one-hot labels with 3 columns"),
    ],
)
def test_ambiguous_labels(y, message):
    with pytest.raises(ValueError, match=message):
        measure("zero_one", y, np.zeros((2, 3)))


def test_doubles_are_not_rounded_across_a_threshold():
    scores, y = np.array([[0.5 + 1e-12], [0.5]]), np.array([0, 0])
    loss = resolve_loss("zero_one", ["output"], lambda: [False])
    assert loss.measure(y, scores, {}).tolist() == [1, 0]
    assert DecisionRule.of(loss, "This").read(scores, {}).classes.tolist() == [1, 0]
