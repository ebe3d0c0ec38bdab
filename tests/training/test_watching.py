"""The callbacks of `fit_and_certify` follow its real training."""

import hub_tasks
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import callbacks
from scipy import sparse
from support import mlp, tensorflow_only
from support_numpy import blobs

import keras_pacbayes as kpb
from keras_pacbayes.callbacks import BoundMonitor, CertifyOnEnd
from keras_pacbayes.training import prior

X, Y = blobs(200)


def one_call(network, *watchers, x=X, y=Y, **options):
    options = {"predictor": "mean", "epochs": 3, "verbose": False, **options}
    return kpb.fit_and_certify(network, x, y, "untrained", callbacks=watchers, **options)


def tags_in(folder):
    files = [str(path) for path in folder.rglob("events*")]
    events = (tf.compat.v1.Event.FromString(r.numpy()) for r in tf.data.TFRecordDataset(files))
    return {(value.tag, event.step) for event in events for value in event.summary.value}


@pytest.mark.slow
@pytest.mark.backend
def test_keras_callbacks_see_the_network_and_each_of_its_epochs(tmp_path):
    model, certificate = one_call(
        mlp(),
        callbacks.CSVLogger(tmp_path / "log.csv"),
        callbacks.ModelCheckpoint(tmp_path / "last.keras"),
        callbacks.TensorBoard(tmp_path / "keras"),
        BoundMonitor(tmp_path / "ours"),
        epochs=20,
    )
    log = pd.read_csv(tmp_path / "log.csv")
    assert log["epoch"].tolist() == list(range(20))
    assert log["loss"].iloc[-1] < log["loss"].iloc[0]
    saved = keras.saving.load_model(tmp_path / "last.keras")
    assert all(map(np.array_equal, saved.get_weights(), model.network.get_weights()))
    assert ("epoch_loss", 19) in tags_in(tmp_path / "keras")
    shown = f"certificate/mean/zero_one/{certificate.method}"
    assert {("prior_training/loss", 20), (shown, 20)} <= tags_in(tmp_path / "ours")


class Recording(keras.Sequential):
    """Notes the first feature of each row that it trains or is validated on."""

    def train_step(self, data):
        MET["train"] += data[0][:, 0].numpy().tolist()
        return super().train_step(data)

    def test_step(self, data):
        MET["validate"] += data[0][:, 0].numpy().tolist()
        return super().test_step(data)

    def compile(self, optimizer, loss, metrics=None):
        super().compile(optimizer, loss, metrics=metrics, run_eagerly=True)


MET = {"train": [], "validate": []}


@pytest.mark.slow
@tensorflow_only
def test_early_stopping_validates_on_a_share_of_the_training_part():
    network = Recording([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    accuracy = keras.metrics.SparseCategoricalAccuracy("accuracy")
    network.compile("adam", "sparse_categorical_crossentropy", [accuracy])
    stop, history = callbacks.EarlyStopping("val_accuracy", 9, patience=2), callbacks.History()
    one_call(network, stop, history, epochs=50, prior_fraction=0.5)
    assert history.epoch == [0, 1, 2]
    train, validate = (set(MET[name]) for name in MET)
    assert (len(train), len(validate)) == (85, 15)
    assert train | validate == set(kpb.split(X, Y)[0][0][:, 0].tolist())
    assert accuracy.count.numpy() == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: (mlp(), tf.data.Dataset.from_tensor_slices((X, Y)).batch(50), None),
        lambda: (mlp(keras.layers.Rescaling(2.0, 1.0)), sparse.csr_matrix(X), Y),
        lambda: (hub_tasks.bert(), *hub_tasks.reviews(60)),
    ],
    ids=["dataset", "sparse", "task"],
)
def test_the_best_weights_are_the_certified_ones(make, tmp_path):
    network, x, y = make()
    best = callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True, mode="max")
    stop = callbacks.EarlyStopping(mode="max", restore_best_weights=True)
    model, _ = one_call(network, best, stop, x=x, y=y)
    saved = keras.saving.load_model(tmp_path / "best.keras")
    assert all(map(np.array_equal, saved.get_weights(), model.network.get_weights()))


@pytest.mark.slow
def test_a_later_fit_follows_the_scheduler_and_overwrites_no_log(tmp_path):
    network, epochs, history = mlp(), [], callbacks.History()

    def schedule(epoch):
        epochs.append(epoch)
        return 0.0

    scheduler = callbacks.LearningRateScheduler(schedule)
    model, _ = one_call(network, scheduler, history, BoundMonitor(tmp_path), predictor="vote")
    assert (epochs, history.epoch) == ([0, 1, 2, 0, 1], [0, 1, 2])
    assert all(map(np.array_equal, model.network.get_weights(), network.get_weights()))
    assert model.kl() == 0
    assert ("kl/total", 2) in tags_in(tmp_path)

    epochs.clear()
    stop = callbacks.EarlyStopping("loss", 9, patience=1)
    one_call(network, scheduler, stop, epochs=50, unlabelled=blobs(seed=1)[0])
    assert epochs == [0, 1, 0, 1]


class Halving(callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.rate = self.model.optimizer.learning_rate = (
            float(self.model.optimizer.learning_rate) / 2
        )


@pytest.mark.slow
def test_a_users_callback_sets_the_rate_beside_our_decay_only():
    one_call(network := mlp(), halving := Halving(), epochs=2)
    assert halving.rate == pytest.approx(3e-3 / 4 / 2)
    network.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(True))
    one_call(network, halving, epochs=2)
    assert halving.rate == pytest.approx(0.1 / 4)


@pytest.mark.slow
def test_without_a_split_they_follow_the_posterior():
    stop = callbacks.EarlyStopping("certificate_estimate", 9, patience=1, mode="min")
    watchers = (stop, history := callbacks.History(), BoundMonitor(None))
    one_call(mlp(), *watchers, predictor="draw", prior_fraction=0, epochs=50)
    assert history.epoch == [0, 1]


@pytest.mark.filterwarnings("ignore:Early stopping conditioned")
def test_a_value_that_is_never_logged_is_refused():
    with pytest.raises(ValueError, match="monitors 'val_accuracy', but this training logs 'loss'"):
        one_call(mlp(), callbacks.EarlyStopping("val_accuracy", mode="max"))


def test_callbacks_that_cannot_work_are_refused_before_any_training(monkeypatch, tmp_path):
    monkeypatch.delattr(prior.Training, "run")
    with pytest.raises(ValueError, match="returns the certificate"):
        one_call(mlp(), CertifyOnEnd(X, Y, None))
    with pytest.raises(ValueError, match="could bring back weights"):
        one_call(mlp(), callbacks.BackupAndRestore(tmp_path))
    with pytest.raises(ValueError, match="without a split every row trains"):
        one_call(mlp(), callbacks.EarlyStopping(), predictor="draw", prior_fraction=0)
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 9)
    (network := mlp()).compile(keras.optimizers.SGD(schedule), "sparse_categorical_crossentropy")
    with pytest.raises(ValueError, match="Leave out one of the two"):
        one_call(network, callbacks.ReduceLROnPlateau("loss"))
