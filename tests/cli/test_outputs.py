"""What an output may replace, and where a result goes."""

import argparse
import contextlib
import io
import os
import stat
from pathlib import Path

import pytest

import keras_pacbayes as kpb
from keras_pacbayes import _files as files
from keras_pacbayes.cli.arguments import with_flags
from keras_pacbayes.cli.commands import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, wrong in (("good.csv", 0), ("bad.csv", 40)):
        rows = "0,0,Łódź\n1,1,Kraków\n" * 50 + "1,0,Łódź\n" * wrong
        Path(name).write_text("label,prediction,site\n" + rows, "utf-8")


def run(line):
    return main(line.split())


def test_a_failed_gate_keeps_the_result_that_passed(capsys):
    for _ in range(2):
        assert run("certify bad.csv --max-risk 0.1") == 1
    assert [path.name for path in Path().glob("cert*.json")] == ["certificate.json"]
    assert run("certify good.csv --max-risk 0.1") == 0
    passed = Path("certificate.json").read_bytes()

    assert run("certify bad.csv --require error<=0.1") == 1
    assert "Wrote certificate.failed.json" in capsys.readouterr().out
    assert Path("certificate.json").read_bytes() == passed
    assert run("report certificate.failed.json bad.csv") == 1
    assert "Not met" in Path("certificate.failed.html").read_text("utf-8")
    assert run("report certificate.json") == run("report certificate.json") == 0


@pytest.mark.parametrize("content", ["a,b\n1,2\n", '{"lr": 0.1}', "<!DOCTYPE html><p>Home"])
def test_a_file_of_another_kind_is_not_replaced(capsys, content):
    assert run("certify good.csv") == 0
    result, other = kpb.Certificate.load("certificate.json"), Path("other")
    other.write_text(content)
    capsys.readouterr()
    assert run("certify good.csv -o other") == run("report certificate.json -o other") == 2
    assert not capsys.readouterr().out
    for write in (result.save, lambda path: kpb.write_report(result, path)):
        with pytest.raises(ValueError, match="not overwritten"):
            write(other)
    with pytest.raises(ValueError, match="is not a report"):
        kpb.write_report(result, "certificate.json")
    assert (other.read_text(), len(os.listdir())) == (content, 5)


def test_an_output_keeps_its_mode_and_is_a_regular_file():
    path = Path("certificate.json")
    path.touch(0o600)
    assert (run("certify good.csv"), stat.S_IMODE(path.stat().st_mode)) == (0, 0o600)
    path.chmod(0o444)
    os.mkfifo("pipe")
    assert run("certify bad.csv") == run("certify good.csv -o pipe") == 2
    with pytest.raises(ValueError, match="not a regular file"):
        kpb.Certificate.load(path).save("pipe")
    assert (kpb.Certificate.load(path).n, Path("pipe").is_fifo()) == (100, True)


def test_no_file_is_written_that_is_too_large_to_read(monkeypatch):
    monkeypatch.setattr(files, "_LARGEST_JSON", 100)
    with pytest.raises(ValueError, match="can be read back"):
        files.write_json("big.json", "monitor", 1, {"name": "Ł" * 20})
    assert not Path("big.json").exists()


def test_a_console_that_lacks_a_letter_loses_no_result():
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")):
        assert run("certify good.csv --slice site") == 0
    assert kpb.CertifiedMetrics.load("certificate.json")["error", "site", "Łódź"].n == 50


@pytest.mark.parametrize(
    ("python", "command"),
    [
        ("`held_out=True` or `trained_on=(x, y)`", "--held-out or --trained-on"),
        ('`prevalence="rows"`, `from_logits=False`', "--prevalence rows, --no-from-logits"),
        ('`class_names=["a", "b"]`, `slices`', "--class-names 'a,b', --slice"),
        ("`model` and `make_stochastic`", "`model` and `make_stochastic`"),
    ],
)
def test_remedies_name_flags(python, command):
    names = ("held_out", "trained_on", "prevalence", "from_logits", "class_names", "model")
    assert with_flags(python, argparse.Namespace(**dict.fromkeys(names))) == command
