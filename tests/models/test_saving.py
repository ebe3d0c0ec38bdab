import json
import zipfile

import keras
import numpy as np
import pytest
import stored
from support import certify
from support_numpy import ROOT, run_python

import keras_pacbayes as kpb

FIXTURES = ROOT / "tests" / "fixtures"

every_format = pytest.mark.parametrize(
    "folder", sorted(FIXTURES.glob("format_*")), ids=lambda p: p.name
)

_REOPEN = """
import json, sys, keras, stored
whole = keras.saving.load_model(sys.argv[1] + "/model.keras", safe_mode=True)
weights = stored.new_model(seed=9, prior_rows=stored.ROWS, prior_scale=0.5)
weights.load_weights(sys.argv[1] + "/model.weights.h5")
found = [stored.state(whole), stored.state(weights)]
stored.train(whole)
print(json.dumps([*found, whole.kl()]))
"""


@pytest.mark.backend
@pytest.mark.slow
def test_files_open_whole_in_a_fresh_process_and_training_goes_on(tmp_path):
    model = stored.new_model()
    stored.train(model)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    whole, weights, later_kl = json.loads(run_python(_REOPEN, tmp_path).stdout)
    assert whole == weights == stored.state(model)
    stored.train(model)
    assert later_kl == pytest.approx(model.kl(), rel=1e-5)


_KILLED = """
import os, signal, sys, keras, stored
def kill(epoch, logs):
    if epoch == 2:
        os.kill(os.getpid(), signal.SIGKILL)
killer = keras.callbacks.LambdaCallback(on_epoch_begin=kill)
stored.train(stored.new_model(), 4, [keras.callbacks.BackupAndRestore(sys.argv[1]), killer])
"""


@pytest.mark.backend
@pytest.mark.slow
def test_training_resumes_after_a_kill_as_if_uninterrupted(tmp_path):
    assert run_python(_KILLED, tmp_path / "backup", check=False).returncode == -9
    resumed, uninterrupted = stored.new_model(seed=7), stored.new_model()
    history = stored.train(resumed, 4, [keras.callbacks.BackupAndRestore(tmp_path / "backup")])
    stored.train(uninterrupted, 4)
    assert history.epoch == [2, 3]
    for ours, theirs in zip(resumed.get_weights(), uninterrupted.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)
    assert certify(resumed, *stored.ROWS).n == 40


@pytest.mark.backend
def test_an_older_checkpoint_does_not_make_used_rows_fresh(tmp_path):
    model = stored.new_model()
    model.save_weights(tmp_path / "early.weights.h5")
    certify(model, *stored.ROWS)
    model.load_weights(tmp_path / "early.weights.h5")
    with pytest.raises(kpb.CertificationError, match="trained or certified on"):
        kpb.holdout_bound(model, *stored.ROWS, predictor="mean")


def test_files_hold_no_rows(tmp_path):
    stored.new_model().save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert not any(row.tobytes() in content for row in stored.PRIOR_ROWS[0])


@pytest.mark.backend
@every_format
def test_stored_models_still_open(folder):
    expected = json.loads((folder / "state.json").read_text())
    whole = keras.saving.load_model(folder / "model.keras")
    weights = stored.new_model(seed=9)
    weights.load_weights(folder / "model.weights.h5")
    certificate = kpb.Certificate.load(folder / "certificate.json")
    for model in (whole, weights):
        assert stored.state(model) == pytest.approx(expected)
        again = certify(model, *stored.ROWS)
        assert again.digests == certificate.digests
        assert again.kl == pytest.approx(certificate.kl)
        with pytest.raises(kpb.CertificationError, match="the prior saw"):
            kpb.audit(model, *stored.PRIOR_ROWS)


@pytest.mark.filterwarnings("error:Skipping variable loading")
@pytest.mark.parametrize("name", stored.DEFAULT_SCALES)
def test_weights_stored_with_the_earlier_default_scale_still_load(name, tmp_path):
    folder = ROOT / "tests/stored_defaults/format_1"
    model = stored.with_default_scales(name)
    model.load_weights(folder / f"{name}.weights.h5")
    model.save(tmp_path / "again.keras")
    expected = json.loads((folder / f"{name}.json").read_text())
    for each in (model, keras.saving.load_model(tmp_path / "again.keras")):
        assert stored.state(each) == pytest.approx(expected)
    stored.train(model)
    assert certify(model, *stored.ROWS).kl != pytest.approx(expected["kl"])


@pytest.mark.filterwarnings("error:Skipping variable loading")
def test_a_model_of_layers_in_format_2_verifies_and_trains_on():
    folder = ROOT / "tests/stored_defaults/format_2"
    net = keras.saving.load_model(folder / "layers.keras")
    assert kpb.verify(kpb.Certificate.load(folder / "layers_draw.json"), net, *stored.ROWS)
    steps = int(net.optimizer.iterations.numpy())
    net.fit(*stored.ROWS, verbose=0)
    assert (steps, int(net.optimizer.iterations.numpy())) == (6, 8)


@pytest.mark.slow
@every_format
def test_stored_files_for_deployment_still_open(folder):
    model = keras.saving.load_model(folder / "model.keras")
    for certified, name in [
        (model, "draw.json"),
        (kpb.load_adapters(stored.lora_base(), folder / "adapters.npz"), "adapters_draw.json"),
        (keras.saving.load_model(folder / "adapted.keras"), "adapters_draw.json"),
    ]:
        certificate = kpb.Certificate.load(folder / name)
        assert kpb.verify(certificate, certified, *stored.ROWS)
        assert kpb.verify(certificate, kpb.export(certified, certificate), *stored.ROWS)

    monitor = kpb.DriftMonitor.load(folder / "monitor.json", model)
    classifier = kpb.SelectiveClassifier.load(folder / "classifier.json", model)
    replayed = kpb.DriftMonitor(classifier, 0.01)
    replayed.update(stored.stream(400, 50))
    assert replayed.seen == monitor.seen == 50
    assert replayed._state.log_wealth == pytest.approx(monitor._state.log_wealth)


def test_a_newer_format_is_refused():
    config = {**stored.new_model().get_config(), "format_version": 99}
    with pytest.raises(ValueError, match="Upgrade keras-pacbayes"):
        type(stored.new_model()).from_config(config)


_ELSEWHERE = """
import sys, keras, stored, keras_pacbayes as kpb
model = keras.saving.load_model(sys.argv[1] + "/model.keras")
certificate = kpb.Certificate.load(sys.argv[1] + "/certificate.json")
assert (found := kpb.verify(certificate, model, *stored.ROWS)), found
print(kpb.export(model, certificate).predict(stored.ROWS[0], verbose=0).ravel().tolist())
stored.train(model)
"""


@pytest.mark.backend
@pytest.mark.slow
def test_a_file_has_the_same_certified_draw_on_another_back_end(tmp_path):
    stored.train(model := stored.new_model())
    certificate = certify(model, *stored.ROWS, predictor="draw")
    certificate.save(tmp_path / "certificate.json")
    model.save(tmp_path / "model.keras")
    other = "tensorflow" if keras.backend.backend() == "jax" else "jax"
    found = json.loads(run_python(_ELSEWHERE, tmp_path, KERAS_BACKEND=other).stdout)
    expected = kpb.export(model, certificate).predict(stored.ROWS[0], verbose=0)
    np.testing.assert_allclose(found, expected.ravel(), atol=1e-5)
