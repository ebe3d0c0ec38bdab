import keras
import numpy as np
import pytest
from event_reading import read_events
from support import certify, compiled, mlp, untrained
from support_numpy import blobs

import keras_pacbayes as kpb
from keras_pacbayes.callbacks import BoundMonitor, CertifyOnEnd


@pytest.mark.backend
@pytest.mark.slow
def test_monitor(tmp_path, capsys):
    x, y = blobs(1000)
    model = untrained(mlp(keras.layers.Dense(8, name="hidden")))
    compiled(model, 1000, metrics=["accuracy"], objective="localized")
    history = model.fit(x, y, 50, 6, 2, [BoundMonitor(tmp_path, update_freq=10)]).history
    assert "certificate_estimate" in capsys.readouterr().out

    events = read_events(tmp_path / "bound")
    assert list(events["estimate/certificate"]) == [1, 2, 3, 4, 5, 6]
    assert list(events["by_batch_risk/error"]) == list(range(10, 121, 10))
    last = {tag: values[max(values)] for tag, values in events.items()}
    assert [*events["estimate/certificate"].values()] == pytest.approx(
        history["certificate_estimate"]
    )
    assert last["kl/total"] == pytest.approx(model.kl())
    assert last["kl_by_layer/hidden"] + last["kl_by_layer/head"] == pytest.approx(model.kl())
    assert last["parameters/lambda"] == pytest.approx(model.loss.lam)
    assert last["parameters/xi"] == pytest.approx(model.loss.xi)
    assert history["error"] == pytest.approx(1 - np.array(history["accuracy"]), abs=1e-5)
    assert 1 <= last["importance_weights/effective_sample_size"] <= 4
    fit, confidence, denominator = (
        last[f"terms_of_equation3_estimate/{name}"] for name in ("fit", "confidence", "denominator")
    )
    assert last["estimate/equation3"] == pytest.approx((fit + confidence) / denominator, rel=1e-5)
    assert last["estimate/equation3"] == pytest.approx(history["loss"][-1], abs=0.02)
    assert last["estimate/algorithm1"] < last["estimate/equation3"]
    assert last["estimate/certificate"] == pytest.approx(
        certify(model, x, y, passes=30).bound, abs=0.03
    )


@pytest.mark.backend
def test_the_weights_that_early_stopping_restores_are_the_ones_certified(tmp_path):
    x, y = blobs()
    model = compiled(untrained(), 200)
    at_end = CertifyOnEnd(x, y, tmp_path / "certificate.json", delta=0.01, passes=2, verbose=False)
    stop = keras.callbacks.EarlyStopping("kl", mode="min", patience=2, restore_best_weights=True)
    history = model.fit(x, y, 200, 9, 0, [at_end, stop, BoundMonitor(None)]).history
    assert at_end.certificate.kl == history["kl"][0] < history["kl"][-1]
    assert kpb.Certificate.load(tmp_path / "certificate.json") == certify(model, x, y, delta=0.01)


def test_mistakes_show_before_training(tmp_path):
    x, y = blobs()
    with pytest.raises(ValueError, match="`delta` must be"):
        CertifyOnEnd(x, y, delta=2)
    with pytest.raises(TypeError, match="deltas"):
        CertifyOnEnd(x, y, deltas=0.1)
    with pytest.raises(ValueError, match="`path` must name a file"):
        CertifyOnEnd(x, y, tmp_path)
    model = compiled(kpb.make_stochastic(mlp(), prior_data=(x, y)), 200)
    with pytest.raises(kpb.CertificationError, match="the prior saw"):
        model.fit(x, y, callbacks=[CertifyOnEnd(x, y, None)], verbose=0)
    assert model.kl() == 0
    model.compile("adam", "mse")
    with pytest.raises(ValueError, match=r"compiled with `loss=kpb\.PacBayesLoss"):
        model.fit(x, np.eye(3)[y], callbacks=[BoundMonitor(None)], verbose=0)


def test_the_certificate_is_printed_if_it_cannot_be_saved(tmp_path, monkeypatch, capsys):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", disk_full)
    x, y = blobs()
    at_end = CertifyOnEnd(x, y, tmp_path / "certificate.json", predictor="draw", verbose=False)
    with pytest.raises(OSError, match="No space left"):
        compiled(untrained(), 200).fit(x, y, 200, verbose=0, callbacks=[at_end])
    assert str(at_end.certificate) in capsys.readouterr().out
