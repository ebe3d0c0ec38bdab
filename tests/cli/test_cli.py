import errno
import json
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from support import certify, compiled, untrained
from support_numpy import blobs, run_python

import keras_pacbayes as kpb
from keras_pacbayes.callbacks import BoundMonitor
from keras_pacbayes.certificates.metrics.table import METRICS
from keras_pacbayes.cli import arguments
from keras_pacbayes.cli.commands import main
from keras_pacbayes.data.census import DUPLICATES
from keras_pacbayes.models.certifying import PREDICTOR_NAMES

X, Y = blobs(400)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    keras.utils.set_random_seed(0)
    folder, model = tmp_path_factory.mktemp("files"), compiled(untrained(), 400)
    model.fit(X, Y, epochs=8, callbacks=[BoundMonitor(folder / "logs")], verbose=0)
    model.save(folder / "model.keras")
    certify(model, X, Y).save(folder / "cert.json")
    np.savez(folder / "data.npz", x=X, y=Y)
    np.savez(folder / "fresh.npz", x=blobs(400, 1)[0])
    return folder


@pytest.fixture
def run(originals, tmp_path, monkeypatch, capsys):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(line):
        capsys.readouterr()
        status = main(line.split())
        out, err = capsys.readouterr()
        assert len(err.splitlines()) == (status != 0)
        return status, out + err

    return run


@pytest.mark.slow
def test_certify_is_a_release_gate_and_agrees_with_the_library(run):
    line = "certify model.keras data.npz --passes 2 --checkpoint parts --max-risk"
    assert run(f"{line} 0.5")[0] == 0
    ours, theirs = map(kpb.Certificate.load, ("certificate.json", "cert.json"))
    assert (ours.bound, ours.terms, ours.digests) == (theirs.bound, theirs.terms, theirs.digests)
    assert any(Path("parts").iterdir())
    status, text = run(f"{line} 0.01 --out strict.json")
    assert (status, "not meet risk<=0.01" in text, Path("strict.json").exists()) == (1, True, True)


@pytest.mark.parametrize("predictor", ["draw", "mean --unlabelled fresh.npz --passes 2"])
def test_export_then_verify(run, predictor):
    assert run(f"certify model.keras data.npz --predictor {predictor} --export p.keras")[0] == 0
    status, text = run("verify certificate.json p.keras data.npz")
    assert (status, "Checked" in text, "Not checked" in text) == (0, True, True)
    assert run("verify cert.json p.keras")[0] == 1


def test_verify_and_report(run):
    assert "KL as recorded" in run("verify cert.json model.keras data.npz")[1]
    assert run("report cert.json model.keras --logs logs")[0] == 0
    assert Path("cert.html").read_text().count("<img") == 2
    np.savez("other.npz", x=X[1:], y=Y[1:])
    assert run("verify cert.json model.keras other.npz")[0] == 1


def test_named_arrays_groups_and_loss_settings(run):
    np.savez("named.npz", images=X, digits=Y, groups=np.arange(400) // 2)
    loss = '{"name":"zero_one","ignore_label":7}'
    assert run(f"certify model.keras named.npz --x images --y digits --loss {loss}")[0] == 0
    c = kpb.Certificate.load("certificate.json")
    assert (c.n, c.loss_config[0]["ignore_label"]) == (200, 7)
    assert run("verify certificate.json model.keras named.npz --x images --y digits")[0] == 0


def cut(name):
    Path(name).write_bytes(Path(name).read_bytes()[:300])


def edit(**changes):
    Path("cert.json").write_text(
        json.dumps({**json.loads(Path("cert.json").read_text()), **changes})
    )


def with_an_own_loss():
    def always_half(y, outputs):
        return 0 * outputs[:, 0] + 0.5

    certify(keras.saving.load_model("model.keras"), X, Y, loss=always_half).save("cert.json")


def edit_model(old, new):
    with zipfile.ZipFile("model.keras") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["config.json"] = members["config.json"].replace(old, new)
    with zipfile.ZipFile("model.keras", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


CERTIFY = "certify model.keras data.npz"


@pytest.mark.parametrize(
    ("damage", "line", "message"),
    [
        (lambda: cut("cert.json"), "verify cert.json", "not valid JSON"),
        (lambda: edit(bound=0.001), "verify cert.json", "inconsistent"),
        (lambda: edit(bound=0.001), "report cert.json", "inconsistent"),
        (lambda: edit(terms={}), "verify cert.json", "is missing"),
        (lambda: edit(format_version=99), "report cert.json", "Upgrade"),
        (lambda: edit(prior="x" * 2**26), "verify cert.json", "too large"),
        (lambda: cut("model.keras"), CERTIFY, "cut short"),
        (lambda: edit_model(b'"format_version": ', b'"format_version": 9'), CERTIFY, "Upgrade"),
        (lambda: cut("data.npz"), CERTIFY, "cut short"),
        (lambda: np.savez("data.npz", x=[Touches()], y=[0]), CERTIFY, "cannot be read"),
        (lambda: np.savez("data.npz", a=X), CERTIFY, "holds 'a'; name the right one with --x"),
        (lambda: np.savez("data.npz", x=X[:3], y=Y[:3]), CERTIFY, "Add data"),
        (None, f"{CERTIFY} --max-gb 1e-6", "raise --max-gb"),
        (None, f"{CERTIFY} --max-risk nan", "expected a number"),
        (None, f"{CERTIFY} --max-risk 2", "pass 0.02"),
        (None, "verify cert.json --require risk<=5", "write 0.02 or 2%"),
        (lambda: edit(attack="PGD"), "verify cert.json", "inconsistent"),
        (with_an_own_loss, "verify cert.json model.keras data.npz", "own loss"),
        (None, f"{CERTIFY} --delta 5", "--delta must"),
        (None, f"{CERTIFY} --out data.npz", "would overwrite"),
        (None, f"{CERTIFY} --export plain.keras", "--predictor draw"),
        (None, f"{CERTIFY} --loss {{", "--loss must be"),
        (None, "certify model.h5 data.npz", "not a .keras file"),
        (None, "verify missing.json", "No such file"),
        (None, "verify cert.json --data data.npz", "unrecognized arguments"),
    ],
)
def test_bad_files_get_one_line(run, damage, line, message):
    if damage:
        damage()
    before = set(Path().iterdir())
    status, text = run(line)
    assert status != 0
    assert message in text
    assert set(Path().iterdir()) == before


@pytest.mark.slow
def test_the_command_prints_nothing_but_its_error(originals):
    code = "import runpy; runpy.run_module('keras_pacbayes')"
    files = (originals / "cert.json", originals / "model.keras", originals / "none.npz")
    done = run_python(code, "verify", *files, check=False)
    assert done.returncode == 2
    assert done.stderr == f"keras-pacbayes: error: {files[2]}: No such file or directory.\n"


@pytest.mark.parametrize(
    ("given", "status", "text"),
    [
        (["certify", "--help"], 0, "--trained-on"),
        (["--version"], 0, kpb.__version__),
        (["certify", "m.keras", "--predictor", "magic"], 2, "invalid choice: 'magic'"),
        (["verify", "c.json", "--\x1b[2K"], 2, r"\x1b[2K"),
    ],
)
def test_help_and_usage_errors_load_not_even_numpy(given, status, text):
    code = "import runpy, sys; sys.modules['numpy'] = None; runpy.run_module('keras_pacbayes')"
    done = run_python(code, *given, check=False)
    assert done.returncode == status
    assert text in done.stdout + done.stderr


def test_the_command_offers_the_librarys_choices():
    assert arguments.DUPLICATES == DUPLICATES
    assert arguments.PREDICTORS == PREDICTOR_NAMES
    assert arguments.METRICS.split(", ") == [*METRICS, "top_K"]


def test_an_unused_array_is_refused_only_if_it_is_a_repeating_id(run):
    line = "certify model.keras data.npz --predictor draw"
    np.savez("data.npz", x=X, y=Y, age=np.arange(400) % 60, user=np.arange(400) // 2)
    status, text = run(line)
    assert (status, "Pass --groups 'user', or --ignore 'user'" in text) == (2, True)
    for flag, n in (("--groups", 200), ("--ignore", 400)):
        assert run(f"{line} {flag} user")[0] == 0
        assert kpb.Certificate.load("certificate.json").n == n


def test_a_failed_export_leaves_the_earlier_file(run, monkeypatch):
    def cut_short(model, path):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    shutil.copy("model.keras", "plain.keras")
    before = set(Path().iterdir())
    monkeypatch.setattr(keras.Model, "save", cut_short)
    status, text = run("certify model.keras data.npz --predictor draw --export plain.keras")
    assert (status, "plain.keras: No space left on device" in text) == (2, True)
    assert Path("plain.keras").read_bytes() == Path("model.keras").read_bytes()
    assert set(Path().iterdir()) - before == {
        Path("certificate.json"),
        Path("keras-pacbayes-tries.json"),
    }


def test_the_bound_is_printed_even_if_it_cannot_be_saved(run, monkeypatch):
    def disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", disk_full)
    status, text = run("certify model.keras data.npz --predictor draw")
    assert (status, text.startswith("With probability at least 95%")) == (2, True)
