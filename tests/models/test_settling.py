"""The learning rate over a long fit."""

import itertools

import keras
import numpy as np
import pytest
from keras.callbacks import LambdaCallback
from support import mlp, untrained
from support_numpy import blobs

import keras_pacbayes as kpb
from keras_pacbayes.models import fitting

pytestmark = pytest.mark.filterwarnings("ignore:The posterior has not learnt")

X, Y = blobs(64)  # Two steps in an epoch.
FALLING = [1, 1, 7 / 8, 5 / 8, 3 / 8, 1 / 8]


@pytest.fixture(autouse=True)
def four_steps_at_full_rate(monkeypatch):
    monkeypatch.setattr(fitting, "STEPS_AT_FULL_RATE", 4)


def compiled_with(optimizer="adam", **options):
    model = untrained(mlp(), **options)
    model.compile(optimizer, kpb.PacBayesLoss(model, len(Y)))
    return model


def share(model):
    return float(model.optimizer.learning_rate) / 0.001


def shares_in_fit(model, *callbacks, epochs=6):
    seen = []
    watch = LambdaCallback(on_epoch_end=lambda *_: seen.append(share(model)))
    model.fit(X, Y, epochs=epochs, verbose=0, callbacks=[watch, *callbacks])
    return seen


@pytest.mark.backend
def test_only_a_long_fit_settles_and_the_next_starts_at_the_full_rate():
    model = compiled_with()
    np.testing.assert_allclose(shares_in_fit(model), FALLING, rtol=1e-6)
    np.testing.assert_allclose(shares_in_fit(model, epochs=2), [1, 1], rtol=1e-6)


@pytest.mark.parametrize(
    "setup",
    [
        lambda: [compiled_with(keras.optimizers.Adam())],
        lambda: [compiled_with(prior_scale=0.1)],
        lambda: [compiled_with(), keras.callbacks.LearningRateScheduler(lambda _, rate: rate)],
    ],
    ids=["own optimizer", "fixed scales", "own scheduler"],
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
    np.testing.assert_allclose(shares_in_fit(model, backup), FALLING[4:], rtol=1e-6)
