"""The command on plain models, TFLite files, tables, images and stored predictions."""

from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from scipy import stats
from support import blobs, mlp, write_tflite

import keras_pacbayes as kpb
from keras_pacbayes.cli.commands import main

X, Y = blobs(300)
NAMES = np.array(["ant", "bee", "cat"])
TABLE = pd.DataFrame(X, columns=[*"abcd"]).assign(
    label=NAMES[Y], site=np.where(X[:, 3] > 0, "n", "s")
)
ERROR = np.mean(X[:, :3].argmax(1) != Y)
PREDICTIONS = "label,prediction,old\nno,no,no\nyes,yes,no\nyes,no,no\nno,no,yes\nyes,yes,yes\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    network = mlp()
    network.set_weights([np.eye(4, 3), np.zeros(3)])
    network.save("plain.keras")
    TABLE.to_csv("test.csv", index=False)
    Path("p.csv").write_text(PREDICTIONS)

    def run(line):
        capsys.readouterr()
        status = main(line.split())
        return status, "".join(capsys.readouterr())

    return run


def issued(kind=kpb.Certificate):
    return kind.load("certificate.json")


def test_a_plain_model_on_a_table_or_on_arrays(run):
    np.savez("test.npz", x=X, y=Y)
    for data in ("test.npz", "test.csv --x a --x b --x c --x d"):
        assert run(f"certify plain.keras {data} --max-risk 0.2")[0] == 0
        assert (issued().method, issued().empirical_risk) == (
            "clopper-pearson",
            pytest.approx(ERROR),
        )
        assert run(f"verify certificate.json plain.keras {data}")[0] == 0
    assert "'site', which was not used" in issued().cautions[0]
    assert "columns, in this order: 'a', 'b', 'c', 'd'" in " ".join(issued().assumptions)


def test_named_inputs_find_their_arrays_and_a_wide_one_cannot_come_from_a_table(run):
    inputs = {name: keras.Input((size,), name=name) for name, size in [("wide", 3), ("narrow", 1)]}
    joined = keras.layers.Concatenate()([*inputs.values()])
    network = keras.Model(inputs, keras.layers.Dense(3)(joined))
    network.set_weights([np.eye(4, 3), np.zeros(3)])
    network.save("named.keras")
    np.savez("test.npz", narrow=X[:, 3:], wide=X[:, :3], y=Y)
    assert run("certify named.keras test.npz")[0] == 0
    assert issued().empirical_risk == pytest.approx(ERROR)
    status, text = run("certify named.keras test.csv")
    assert (status, "Save the rows as .npz" in text) == (2, True)


def test_an_overlap_that_could_not_be_checked_is_named(run):
    np.savez("test.npz", x=X[:200], y=Y[:200])
    np.savez("train.npz", x=X[200:], y=Y[200:])
    for flags, is_named in (("", True), ("--trained-on train.npz", False)):
        text = " ".join(run(f"certify plain.keras test.npz {flags}")[1].split())
        assert ("Not checked: Whether the model trained on these rows" in text) == is_named


def test_requirements_on_a_tflite_file_set_the_status(run):
    write_tflite("m.tflite", np.eye(4, 3))
    line = "certify m.tflite test.csv --slice site --baseline plain.keras --require"
    assert run(f"{line} sensitivity[mean]>=0.8 --require error_increase<=5%")[0] == 0
    found = issued(kpb.CertifiedMetrics)
    assert found["error_increase", "site", "n"].measured == 0
    cat = found["sensitivity", "cat", "site", "s"]
    assert cat.n == np.sum((Y == 2) & (X[:, 3] <= 0))

    check = "certificate.json m.tflite test.csv --require sensitivity[cat]@site=s>="
    assert run(f"verify {check}{cat.bound - 0.001}")[0] == 0
    status, text = run(f"report {check}{cat.bound + 0.001}")
    assert (status, "Not met" in text) == (1, True)
    assert "Not met" in Path("certificate.html").read_text()
    worst = min(found["sensitivity", name, "site", site].bound for site in "ns" for name in NAMES)
    assert run(f"verify certificate.json --require sensitivity@site>={worst - 0.001}")[0] == 0
    assert run(f"verify certificate.json --require sensitivity@site>={worst + 0.001}")[0] == 1


def test_predictions_alone(run):
    assert run("certify p.csv --metrics precision --baseline old")[0] == 0
    found = issued(kpb.CertifiedMetrics)
    assert found["precision", "yes"].bound == pytest.approx(stats.beta.ppf(0.05 / 3, 2, 1))
    assert found["error_increase"].measured == pytest.approx(-0.4)
    assert "Nothing about the model was checked" in " ".join(found.assumptions)
    assert run("verify certificate.json p.csv")[0] == 0
    assert run("verify certificate.json p.csv --predictions old")[0] == 1

    Path("s.csv").write_text("label,p\n0,0.1\n1,0.4\n0,0.35\n1,0.2\n")
    assert run("certify s.csv --predictions p --threshold 0.3 --metrics auc,error")[0] == 0
    assert [each.measured for each in issued(kpb.CertifiedMetrics).values()] == [0.75, 0.5]


def test_whole_numbers_mean_the_same_with_a_decimal_point(run):
    results = []
    for end in ("", ".0"):
        rows = "".join(f"{y}{end},{p}{end},{g}{end}\n" for y, p, g in ["111", "102", "003", "113"])
        Path("n.csv").write_text("label,prediction,groups\n" + rows)
        assert run("certify n.csv --class-names 1,0 --metrics sensitivity")[0] == 0
        results.append(issued(kpb.CertifiedMetrics))
        assert run("certify n.csv")[0] == run("verify certificate.json n.csv")[0] == 0
    assert results[0] == results[1]
    assert run("verify certificate.json plain.keras n.csv")[0] == 2


def test_rows_that_stray_quotes_swallow_are_counted(run):
    Path("p.csv").write_text(PREDICTIONS + 'no,no,"5\nno,yes,no\nno,yes,7"\n')
    assert "2 lines of p.csv lie inside quoted cells" in run("certify p.csv")[1]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(",", " , ").rstrip(),
        lambda text: text.replace("yes", '"yes"'),
        lambda text: text.replace("\n", ",,\n"),
        lambda text: text.replace("\n", "\n\n", 2) + ",,\n,,\n",
    ],
)
def test_a_file_as_spreadsheets_save_it_gives_the_same_result(run, saved):
    run("certify p.csv")
    clean = issued()
    Path("p.csv").write_bytes(saved(PREDICTIONS).encode())
    status, text = run("certify p.csv")
    assert (status, issued().bound, issued().digests) == (0, clean.bound, clean.digests)
    assert ("4 empty rows" in text) == ("\n\n" in saved(PREDICTIONS))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PREDICTIONS.replace(",", ";").encode(), "';' between its cells"),
        (PREDICTIONS.encode("utf-16"), "not UTF-8"),
        (b"Results\n" + PREDICTIONS.encode(), "column names in row 1"),
        (PREDICTIONS.encode() + b"yes,yes", "row 7 has fewer cells"),
        (PREDICTIONS.encode() + b"yes,yes,no,no", "line 7"),
        (PREDICTIONS.encode() + b'yes,"yes,no\nno,no,no', "cannot be read"),
        (PREDICTIONS.encode() + b",yes,no", "row 7 of column 'label' is blank"),
        (PREDICTIONS.replace("old", "label").encode(), "several columns named 'label'"),
        (b'label,prediction\n0,0.2\n1,0.9\n1,"0,8"', "row 4 of column 'prediction' is '0,8'"),
        (b"label,prediction\n", "no rows"),
        (b"", "cannot be read"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(run, content, message):
    Path("p.csv").write_bytes(content)
    status, text = run("certify p.csv")
    assert (status, message in text) == (2, True), text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plain.keras test.csv", "takes 4 columns"),
        ("plain.keras test.csv --slice site --trained-on test.csv", "are in `trained_on`"),
        ("plain.keras test.csv --x a --x b --x c --x d --passes 3", "--passes needs a model from"),
        ("plain.keras test.csv --metrics f1 --max-risk 0.1", "Use --require"),
        ("plain.keras test.csv --require error>=0.1", "so use <="),
        ("plain.keras test.csv --require f1>=90", "or end in %"),
        ("plain.keras test.csv --require f1>0.9", "not a requirement"),
        ("p.csv --require f1>=0.9 --require f1[no]>=0.9", "List all in --classes"),
        ("plain.keras test.csv --require error@site=w<=0.5", "No bound answers"),
        ("plain.keras test.xlsx", "Save it as CSV"),
        ("plain.keras", "Name a model and its data"),
        ("p.csv --predictions label", "both a prediction and the label"),
        ("p.csv --trained-on test.csv", "needs a model"),
    ],
)
def test_bad_arguments(run, line, message):
    status, text = run(f"certify {line}")
    assert (status, message in text) == (2, True), text


@pytest.mark.slow
def test_a_folder_of_images_is_read_as_keras_reads_it(run):
    random = np.random.default_rng(0)
    for number in range(24):
        Path(folder := f"images/{NAMES[number % 3]}").mkdir(parents=True, exist_ok=True)
        keras.utils.save_img(f"{folder}/{number}.png", random.integers(256, size=(9, 7, 3)))
    Path("images/.DS_Store").touch()
    network = keras.Sequential([keras.Input((4, 5, 3)), layers.Flatten(), layers.Dense(3)])
    network.save("pictures.keras")
    assert run("certify pictures.keras images")[0] == 0
    dataset = keras.utils.image_dataset_from_directory("images", image_size=(4, 5))
    assert kpb.verify(issued(), network, dataset)
    assert issued().class_names == list(NAMES)

    for name, message in [("cat/a.webp", "would be left out"), ("cat/a.png", "not a whole image")]:
        Path("images", name).write_bytes(b"?")
        assert message in run("certify pictures.keras images")[1]
        Path("images", name).unlink()
