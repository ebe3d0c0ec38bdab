"""The same losses on tensors, as training uses them."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy.special import softmax
from support import certify, compiled, mlp, untrained

from keras_pacbayes import losses
from keras_pacbayes.backend.outputs import describe_outputs
from keras_pacbayes.losses.resolving import resolve_loss


@pytest.fixture
def generator():
    return np.random.default_rng(0)


@pytest.mark.backend
@pytest.mark.parametrize("columns", [1, 3])
def test_tensors_and_arrays_give_the_same_losses(generator, columns):
    logits = generator.normal(size=(6, 5, columns)).astype("float32")
    classes = generator.integers(max(columns, 2), size=(6, 5))
    marks, mask = generator.integers(2, size=logits.shape), generator.random((6, 5)) < 0.8
    costs = generator.random((max(columns, 2),) * 2)
    on_classes = ["zero_one", "expected_error", "bounded_cross_entropy", "brier", "dice"]
    on_classes += ["floored_cross_entropy", losses.Cost(costs), losses.Unbounded("cross_entropy")]
    on_columns = ["multi_label", losses.SquaredError(-1, 2), losses.OutsideTolerance(1)]
    cases = [(loss, classes) for loss in on_classes] + [(loss, marks) for loss in on_columns]
    for loss, y in cases:
        for from_logits, scores in ((True, logits), (False, 0.9 * softmax(logits, axis=-1))):
            resolved = resolve_loss(loss, ["output"], lambda flag=from_logits: [flag])
            for each in (resolved, resolved.surrogate()):
                arrays = (y, scores, {0: mask})
                tensors = keras.tree.map_structure(keras.ops.convert_to_tensor, arrays)
                np.testing.assert_allclose(each.rows(*arrays), each.rows(*tensors), atol=1e-5)


@pytest.mark.parametrize(
    ("tail", "from_logits"),
    [
        (lambda: layers.Dense(3), True),
        (lambda: layers.Dense(1), True),
        (lambda: layers.Dense(1, "sigmoid"), False),
        (lambda: layers.Softmax(), False),
        (lambda: layers.Lambda(keras.ops.sigmoid), False),
        (lambda: layers.Activation("log_softmax"), True),
    ],
)
def test_logits_are_told_from_probabilities(tail, from_logits):
    network = mlp()
    network.add(tail())
    assert describe_outputs(network, np.full((2, 4), 0.01, "float32"))[0].from_logits is from_logits


@pytest.mark.backend
@pytest.mark.slow
def test_a_tagger_honours_its_padding_mask_and_n_counts_sentences(generator):
    x = generator.integers(1, 9, size=(60, 8))
    x[:, 5:] = 0
    y = np.where(x > 0, x % 2, generator.integers(2, size=x.shape))
    network = keras.Sequential(
        [keras.Input((8,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True), layers.Dense(2)]
    )
    model = compiled(untrained(network, prior_scale=0.5), 10_000, rate=0.05)
    model.fit(x, y, batch_size=60, epochs=40, verbose=0)
    certificate = certify(model, x, y)
    assert certificate.n == 60
    assert certificate.empirical_risk < 0.03


@pytest.mark.backend
@pytest.mark.slow
@pytest.mark.parametrize("loss", [losses.Dice(), losses.MultiLabelError()])
def test_surrogates_train_their_losses(generator, loss):
    x = generator.normal(size=(64, 6, 1)).astype("float32")
    model = compiled(
        untrained(keras.Sequential([keras.Input((6, 1)), layers.Dense(1)]), prior_scale=1.0),
        10_000,
        rate=0.1,
        loss=loss,
    )
    model.fit(x, x < 0, batch_size=64, epochs=60, verbose=0)
    assert certify(model, x, x < 0, loss=loss).empirical_risk < 0.1
