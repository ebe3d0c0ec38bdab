"""The learning rate over a fit, and the price of the KL."""

import itertools

import keras
import numpy as np
import pytest
from keras.callbacks import LambdaCallback
from support import mlp, untrained
from support_numpy import blobs

import keras_pacbayes as kpb
from keras_pacbayes.models import pacing

pytestmark = pytest.mark.filterwarnings("ignore:The posterior has not learnt")

X, Y = blobs(64)  # Two steps in an epoch.
# Six epochs start at twice the optimizer's rate. These are the rates of their last steps.
FALLING = 2 * (1 - np.arange(1.5, 12, 2) / 12)


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    monkeypatch.setattr(pacing, "_STEPS_AT_OWN_RATE", 48)


def compiled_with(optimizer="adam", by_hand=False, **options):
    model = untrained(mlp(), **options)
    if by_hand:
        model = keras.Sequential([keras.Input((4,)), kpb.layers.Dense(3)])
    model.compile(optimizer, kpb.PacBayesLoss(model, len(Y)))
    return model


def with_a_learnt_prior():
    (network := mlp()).layers[0].bias.assign([0.3, 0.0, 0.0])
    model = kpb.make_stochastic(network, prior_data=blobs(64, seed=1))
    model.compile("adam", kpb.PacBayesLoss(model, len(Y)))
    return model


def share(model):
    return float(model.optimizer.learning_rate) / 0.001


def shares_in_fit(model, *callbacks, epochs=6):
    seen = []
    watch = LambdaCallback(on_epoch_end=lambda *_: seen.append(share(model)))
    model.fit(X, Y, epochs=epochs, verbose=0, callbacks=[watch, *callbacks])
    return seen


@pytest.mark.backend
@pytest.mark.parametrize("by_hand", [False, True])
def test_the_rate_falls_in_every_fit_and_a_checkpoint_keeps_that(by_hand, tmp_path):
    model = compiled_with(by_hand=by_hand)
    saving = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
    np.testing.assert_allclose(shares_in_fit(model, saving), FALLING, rtol=1e-5)
    assert share(model) == pytest.approx(1)
    loaded = keras.saving.load_model(tmp_path / "1.keras")
    np.testing.assert_allclose(shares_in_fit(loaded), FALLING, rtol=1e-5)


@pytest.mark.parametrize(
    "setup",
    [
        lambda: [compiled_with(keras.optimizers.Adam())],
        lambda: [with_a_learnt_prior()],
        lambda: [compiled_with(), keras.callbacks.LearningRateScheduler(lambda _, rate: rate)],
    ],
    ids=["own optimizer", "trained layers", "own scheduler"],
)
def test_a_rate_that_is_the_users_is_kept(setup):
    np.testing.assert_allclose(shares_in_fit(*setup()), np.ones(6), rtol=1e-6)


@pytest.mark.backend
def test_a_callback_that_sets_the_rate_has_the_last_word():
    model = compiled_with()
    halve = LambdaCallback(on_train_begin=lambda _: model.optimizer.learning_rate.assign(0.0005))
    np.testing.assert_allclose([*shares_in_fit(model, halve), share(model)], 0.5, rtol=1e-6)


def test_an_interrupted_fit_restores_the_rate_and_resumes_on_the_same_line(tmp_path):
    steps = itertools.count()

    def interrupt(batch, logs):
        if next(steps) == 9:  # Inside the fifth epoch.
            raise KeyboardInterrupt

    model, backup = compiled_with(), keras.callbacks.BackupAndRestore(str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        shares_in_fit(model, backup, LambdaCallback(on_train_batch_begin=interrupt))
    assert share(model) == pytest.approx(1)
    np.testing.assert_allclose(shares_in_fit(model, backup), FALLING[4:], rtol=1e-5)


@pytest.mark.backend
@pytest.mark.slow
@pytest.mark.filterwarnings("error:The posterior has not learnt")
def test_the_defaults_leave_the_constant_prediction_that_traps_the_whole_kl(monkeypatch):
    """A text's label is that of most of its five words, and padding follows them."""
    monkeypatch.undo()
    generator = np.random.default_rng(0)
    words = generator.integers(1, 800, (3000, 5))
    y = (np.sum(words % 2, axis=1) + generator.normal(0, 0.7, 3000) > 2.3).astype(int)
    x = np.pad(words, ((0, 0), (0, 11))).astype("int32")

    def error(**options):
        body = [kpb.layers.Embedding(800, 16), keras.layers.GlobalAveragePooling1D()]
        net = keras.Sequential([keras.Input((16,), dtype="int32"), *body, kpb.layers.Dense(2)])
        net.compile("adam", kpb.PacBayesLoss(net, 2000, **options))
        net.fit(x[:2000], y[:2000], epochs=40, verbose=0)
        return np.mean(net.predict(x[2000:], verbose=0).argmax(1) != y[2000:])

    assert error() < 0.35
    with pytest.warns(UserWarning, match="Leave `kl_weight` out"):
        assert error(kl_weight=1) > 0.4
