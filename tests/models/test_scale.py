"""Certifying on several devices, in several processes, and over several runs."""

import json
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import certify, linear, mlp, move_posterior, on_torch, untrained
from support_numpy import ROOT, blobs, run_python

import keras_pacbayes as kpb
from keras_pacbayes.models.meters import MonteCarlo
from keras_pacbayes.models.runner import Evaluator

_OWN_NETWORK = ["unshare", "--map-root-user", "--net", "--uts"]


def reports(*command):
    done = subprocess.run([*command], capture_output=True, text=True, check=False, timeout=300)
    assert not done.returncode, done.stderr[-3000:]
    lines = done.stdout.splitlines()
    return [json.loads(line[7:]) for line in lines if line.startswith("report ")]


def check_same_as_alone(report):
    assert report["together"]["bounds"] == report["alone"]["bounds"]
    if report["alone"]["step"]:
        assert np.abs(report["alone"]["step"]).min() > 0
        np.testing.assert_allclose(report["together"]["step"], report["alone"]["step"], rtol=0.01)


@pytest.mark.backend
@pytest.mark.slow
@pytest.mark.skipif(on_torch, reason="PyTorch runs on one device")
def test_two_devices():
    (report,) = reports(sys.executable, ROOT / "tests/distributed.py", "1", "0")
    check_same_as_alone(report)
    assert (report["devices"], report["rows"]) == (2, 3 * 640)


@pytest.mark.backend
@pytest.mark.slow
@pytest.mark.skipif(on_torch, reason="PyTorch runs on one device")
def test_two_processes():
    if (
        not shutil.which("unshare")
        or subprocess.run([*_OWN_NETWORK, "true"], check=False).returncode
    ):
        pytest.skip("needs a network namespace")
    both = reports(*_OWN_NETWORK, sys.executable, ROOT / "tests/distributed.py", "2")
    assert len(both) == 2
    assert sum(report["rows"] for report in both) == 3 * 640
    for report in both:
        check_same_as_alone(report)
        assert report["rows"] >= 640
        assert "all of the rows" in report["sharded"]
    failures = sorted(report["failure"] for report in both)
    assert "Another process failed" in failures[0]
    assert "must lie in [0, 1]" in failures[1]


@pytest.mark.backend
def test_every_part_has_noise_of_its_own(monkeypatch):
    seen, outputs_of = [], MonteCarlo.outputs

    def noting(self, rows, noise):
        outputs = outputs_of(self, rows, noise)
        seen.append(outputs.values / rows.x)
        return outputs

    monkeypatch.setattr(MonteCarlo, "outputs", noting)
    x = np.linspace(1, 2, 256, dtype="float32")[:, None]
    certify(linear([0.0], 1.0), x, x[:, 0] > 1.5, batch_size=4)
    assert len(np.unique(np.round(seen, 3), axis=0)) == len(seen) == 128


@pytest.fixture
def batches(monkeypatch):
    """Counts the batches scored, and interrupts at the number `batches.limit`."""

    class Counter:
        count, limit = 0, None

    call = Evaluator.__call__

    def counting(self, *args, **options):
        Counter.count += 1
        if Counter.count == Counter.limit:
            raise KeyboardInterrupt
        return call(self, *args, **options)

    monkeypatch.setattr(Evaluator, "__call__", counting)
    return Counter


@pytest.mark.backend
@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"predictor": "draw"}, {"predictor": "vote"}])
def test_an_interrupted_run_resumes_to_the_same_certificate(options, batches, tmp_path):
    model, (x, y) = move_posterior(linear([1.0] * 4, 1.0)), blobs(640, classes=2)
    options = {"batch_size": 4, **options}
    whole, total = certify(model, x, y, **options), batches.count
    batches.limit = total + int(0.8 * total)
    with pytest.raises(KeyboardInterrupt):
        certify(model, x, y, checkpoint=tmp_path, **options)
    assert certify(model, x, y, checkpoint=tmp_path, **options) == whole
    assert batches.count - batches.limit < 0.45 * total


@pytest.mark.slow
def test_a_checkpoint_of_anything_else_is_passed_over(tmp_path):
    model, (x, y) = move_posterior(untrained()), blobs(200)
    other_labels = np.where(np.arange(200) == 7, (y + 1) % 3, y)

    for labels, options in [
        (y, {}),
        (other_labels, {}),
        (y, {"seed": 1}),
        (y, {"loss": kpb.losses.BoundedCrossEntropy(0.05)}),
        (y, {"loss": kpb.losses.BoundedCrossEntropy(0.050001)}),
    ]:
        kept = certify(model, x, labels, batch_size=4, checkpoint=tmp_path, **options)
        assert kept == certify(model, x, labels, batch_size=4, **options)
    model.network.layers[-1].activation = keras.ops.negative
    kept = certify(model, x, y, batch_size=4, checkpoint=tmp_path)
    assert kept == certify(model, x, y, batch_size=4)
    grouped = {"batch_size": 4, "groups": np.arange(200) // 2}
    assert certify(model, x, y, checkpoint=tmp_path, **grouped) == certify(model, x, y, **grouped)


@pytest.mark.slow
def test_a_checkpoint_tells_apart_networks_with_the_same_weights(tmp_path):
    x, y = blobs(400)
    for offset in (0.0, 0.3):
        keras.utils.set_random_seed(0)
        model = untrained(mlp(keras.layers.Rescaling(1.0, offset)))
        options = {"predictor": "draw", "batch_size": 1}
        assert certify(model, x, y, checkpoint=tmp_path, **options) == certify(
            model, x, y, **options
        )


def test_bad_checkpoints(tmp_path):
    model, (x, y) = untrained(), blobs(200)
    certify(model, x, y, batch_size=4, checkpoint=tmp_path)
    (path,) = tmp_path.iterdir()
    content = path.read_bytes()
    for damaged in (b"", content[:-30], content[:90] + b"\0" * 40 + content[130:]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="Delete that file"):
            certify(model, x, y, batch_size=4, checkpoint=tmp_path)
    for wrong in (path, path / "inside", True):
        with pytest.raises(ValueError, match="must name a folder"):
            certify(model, x, y, checkpoint=wrong)
    with pytest.raises(kpb.CertificationError, match="needs a bounded loss from"):
        certify(model, x, y, checkpoint=tmp_path, loss=lambda y, scores: 0 * scores[:, 0])
    shuffled = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(200).batch(50)
    with pytest.raises(kpb.CertificationError, match="without its shuffle"):
        certify(model, shuffled, checkpoint=tmp_path)


_WITHOUT_TENSORFLOW = """
import sys
sys.modules["tensorflow"] = None
import keras_pacbayes as kpb, keras_pacbayes.callbacks
from support import mlp
from support_numpy import blobs
print(kpb.fit_and_certify(mlp(), *blobs(), "untrained", epochs=1, verbose=False)[1].n)
"""


@pytest.mark.backend
@pytest.mark.skipif(keras.backend.backend() != "jax", reason="specific to the JAX back end")
def test_jax_trains_and_certifies_arrays_without_tensorflow():
    assert run_python(_WITHOUT_TENSORFLOW).stdout.split() == ["80"]


def test_checkpoints_resume_on_numpy_2_0(batches, tmp_path, monkeypatch):
    """There `savez_compressed` stores every keyword as an array, even `allow_pickle`."""
    save = np.savez_compressed

    def as_in_2_0(file, **arrays):
        save(file, **{f"{k}_" if k == "allow_pickle" else k: v for k, v in arrays.items()})

    monkeypatch.setattr(np, "savez_compressed", as_in_2_0)
    model, rows = untrained(), blobs()
    first, measured = certify(model, *rows, checkpoint=tmp_path), batches.count
    assert certify(model, *rows, checkpoint=tmp_path) == first
    assert batches.count - measured < measured
