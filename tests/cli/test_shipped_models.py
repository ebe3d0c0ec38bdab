"""The command on plain models, TFLite files, tables, images and stored predictions."""

from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from scipy import stats
from support import mlp, write_tflite
from support_numpy import blobs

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
        assert run(f"certify plain.keras {data} --held-out --max-risk 0.2")[0] == 0
        assert (issued().method, issued().empirical_risk) == (
            "clopper-pearson",
            pytest.approx(ERROR),
        )
        assert run(f"verify certificate.json plain.keras {data}")[0] == 0
    assert not issued().cautions
    assert "columns, in this order: 'a', 'b', 'c', 'd'" in " ".join(issued().assumptions)


def test_named_inputs_find_their_arrays_and_a_wide_one_cannot_come_from_a_table(run):
    inputs = {name: keras.Input((size,), name=name) for name, size in [("wide", 3), ("narrow", 1)]}
    joined = keras.layers.Concatenate()([*inputs.values()])
    network = keras.Model(inputs, keras.layers.Dense(3)(joined))
    network.set_weights([np.eye(4, 3), np.zeros(3)])
    network.save("named.keras")
    np.savez("test.npz", narrow=X[:, 3:], wide=X[:, :3], y=Y)
    assert run("certify named.keras test.npz --held-out")[0] == 0
    assert issued().empirical_risk == pytest.approx(ERROR)
    status, text = run("certify named.keras test.csv")
    assert (status, "Save the rows as .npz" in text) == (2, True)


def test_a_plain_model_needs_its_training_rows_or_a_declaration(run):
    np.savez("test.npz", x=X[:200], y=Y[:200])
    np.savez("train.npz", x=X[200:], y=Y[200:])
    status, text = run("certify plain.keras test.npz")
    assert (status, "--held-out" in text, "--trained-on" in text) == (2, True, True)
    assert "held_out" not in text
    for flags, is_declared in (("--held-out", True), ("--trained-on train.npz", False)):
        assert run(f"certify plain.keras test.npz {flags}")[0] == 0
        assert bool(issued().provisos) == is_declared


def test_a_model_gets_the_values_that_predict_would(run):
    items, kinds = 900_000_001 + 2 * np.arange(4), [" a", " b"]
    inputs = {
        "item": keras.Input((1,), dtype="int64", name="item"),
        "kind": keras.Input((1,), dtype="string", name="kind"),
    }
    codes = [
        layers.IntegerLookup(vocabulary=items, output_mode="one_hot")(inputs["item"]),
        layers.StringLookup(vocabulary=kinds, output_mode="one_hot")(inputs["kind"]),
    ]
    scores = layers.Dense(1, "sigmoid")
    network = keras.Model(inputs, scores(layers.Concatenate()(codes)))
    scores.set_weights([np.array([[0, 2, -2, 1, -1, 0, 1.5, -1.5]]).T, np.zeros(1)])
    network.save("codes.keras")
    item, kind = np.arange(80) % 4, np.arange(80) // 4 % 2
    is_positive = np.take([2, -2, 1, -1], item) + np.take([1.5, -1.5], kind) > 0
    table = {"Item": items[item], "Kind": np.take(kinds, kind), "Label": is_positive}
    pd.DataFrame(table).to_csv("codes.csv", sep=";")
    assert run("certify codes.keras codes.csv --held-out --duplicates natural")[0] == 0
    assert issued().empirical_risk == 0


def test_a_repeating_id_is_refused_until_it_is_named_or_dismissed(run):
    patients = pd.DataFrame({"label": np.arange(30) % 2, "prediction": 1, "age": 40})
    patients.loc[np.arange(300) // 10].to_csv("p.csv", index_label="Patient ID")
    status, text = run("certify p.csv")
    assert (status, "--groups 'Patient ID'" in text) == (2, True)
    for flag, n in (("--groups", 30), ("--ignore", 300)):
        assert main(["certify", "p.csv", flag, "patient id"]) == 0
        assert issued().n == n
    assert "'Patient ID' are independent" in " ".join(issued().assumptions)
    assert run("verify certificate.json p.csv")[0] == 0
    patients.loc[np.arange(300) // 10].to_csv("p.csv")
    assert "'Unnamed: 0' looks like an id" in run("certify p.csv")[1]


def test_a_blank_that_the_model_cannot_take_is_found_by_its_place_in_the_file(run):
    TABLE.assign(b=TABLE["b"].mask(TABLE.index == 5)).to_csv("test.csv", index=False)
    status, text = run("certify plain.keras test.csv --ignore site --held-out")
    assert (status, "row 7 of test.csv, where column 'b' is blank" in text) == (2, True)


def test_folders_whose_order_is_in_doubt_need_class_names(run):
    for level, name in enumerate(["1", "10", "2"]):
        Path("images", name).mkdir(parents=True)
        for number in range(4):
            image = 100 * np.eye(3)[level] + np.full((2, 2, 3), number)
            keras.utils.save_img(f"images/{name}/{number}.png", image, scale=False)
    pool = layers.GlobalAveragePooling2D()
    network = keras.Sequential([keras.Input((2, 2, 3)), pool, layers.Dense(3)])
    network.set_weights([np.eye(3), np.zeros(3)])
    network.save("colours.keras")
    kpb.make_stochastic(network, prior_source="pretrained").save("stochastic.keras")
    for line in ("colours.keras images --held-out", "stochastic.keras images --predictor draw"):
        status, text = run(f"certify {line}")
        assert (status, "--class-names" in text) == (2, True)
        assert run(f"certify {line} --class-names 1,10,2 --attempts 2")[0] == 0
        assert issued().empirical_risk == 0


def test_a_requirement_on_named_classes_holds_for_all_or_names_one(run):
    rows = "cancer,cancer\ncancer,healthy\n" * 50 + "healthy,healthy\n" * 100
    Path("p.csv").write_text("label,prediction\n" + rows)
    assert run("certify p.csv --require sensitivity>=0.9")[0] == 1
    assert run("certify p.csv --require sensitivity[healthy]>=0.9")[0] == 0


def test_requirements_on_a_tflite_file_set_the_status(run):
    write_tflite("m.tflite", np.eye(4, 3))
    line = "certify m.tflite test.csv --slice site --baseline plain.keras --held-out --require"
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
    assert run("certify p.csv --metrics precision --classes yes --baseline old")[0] == 0
    found = issued(kpb.CertifiedMetrics)
    assert found["precision", "yes"].bound == pytest.approx(stats.beta.ppf(0.05 / 2, 2, 1))
    assert found["error_increase"].measured == pytest.approx(-0.4)
    assert "Nothing about the model was checked" in " ".join(found.assumptions)
    assert run("verify certificate.json p.csv --baseline old")[0] == 0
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


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "Results\n" + text.replace(",", ";").replace("label", "Label"),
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
    assert ("2 empty rows" in text) == ("\n\n" in saved(PREDICTIONS))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PREDICTIONS.encode() + b",yes,no", "row 7 of column 'label' is blank"),
        (PREDICTIONS.encode() + b"#N/A,#N/A,no", "row 7 of column 'label' is '#N/A'"),
        (PREDICTIONS.encode() * 2, "row 7 repeats the column names"),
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
        ("plain.keras test.csv --slice site --trained-on test.csv", "are in --trained-on"),
        ("plain.keras test.csv --x a --x b --x c --x d --passes 3", "--passes needs a model from"),
        ("plain.keras test.csv --metrics f1 --max-risk 0.1", "Use --require"),
        ("plain.keras test.csv --require error>=0.1", "so use <="),
        ("plain.keras test.csv --require f1>=90", "or end in %"),
        ("plain.keras test.csv --require f1>0.9", "not a requirement"),
        ("p.csv --baseline-threshold 0.2", "needs --baseline"),
        ("p.csv --max-gb 1e-9", "raise --max-gb"),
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
    Path("images/ant/0.png").rename("images/ant/.0.png")
    network = keras.Sequential([keras.Input((4, 5, 3)), layers.Flatten(), layers.Dense(3)])
    network.save("pictures.keras")
    assert run("certify pictures.keras images --held-out")[0] == 0
    dataset = keras.utils.image_dataset_from_directory("images", image_size=(4, 5))
    assert kpb.verify(issued(), network, dataset)
    assert issued().class_names == list(NAMES)

    keras.utils.save_img("images/cat/moving.gif", random.integers(256, size=(9, 7, 3)))
    keras.Sequential([keras.Input((4, 5, 1)), layers.Flatten(), layers.Dense(3)]).save("grey.keras")
    assert (run("certify grey.keras images --held-out")[0], issued().n) == (0, 25)

    for name, message in [("cat/a.webp", "would be left out"), ("cat/a.png", "not a whole image")]:
        Path("images", name).write_bytes(b"?")
        assert message in run("certify pictures.keras images")[1]
        Path("images", name).unlink()


def test_a_slice_is_not_taken_out_of_the_inputs_in_favour_of_an_id(run):
    table = TABLE[[*"abc", "label"]].assign(sex=np.arange(300) % 2)
    table.rename_axis("row").to_csv("test.csv")
    line = "certify plain.keras test.csv --held-out --slice sex"
    status, text = run(line)
    assert (status, "Name each input in order with --x" in text) == (2, True)
    assert run(f"{line} --ignore row")[0] == 0
    assert issued(kpb.CertifiedMetrics)["error"].measured == pytest.approx(ERROR)


def test_an_id_counts_as_a_slice_too_and_across_the_training_file(run):
    TABLE[[*"abcd", "label"]].assign(patient_id=np.arange(300) // 30).to_csv("t.csv", index=False)
    line = "certify plain.keras t.csv --x a --x b --x c --x d"
    status, text = run(f"{line} --held-out --slice patient_id")
    assert (status, "--groups 'patient_id'" in text) == (2, True)

    visits = TABLE.assign(patient_id=np.arange(300) % 150)
    visits[:150].to_csv("train.csv", index=False)
    visits[150:].to_csv("t.csv", index=False)
    status, text = run(f"{line} --trained-on train.csv")
    assert (status, "150 rows share theirs" in text) == (2, True)
    assert run(f"{line} --trained-on train.csv --ignore patient_id")[0] == 0


def test_a_table_that_numpy_saved(run):
    np.savetxt("t.csv", np.c_[Y, X[:, :3].argmax(1)], delimiter=",", header="label,prediction")
    Path("t.csv").write_text(Path("t.csv").read_text().removeprefix("# "))
    assert run("certify t.csv")[0] == 0
    assert issued().empirical_risk == pytest.approx(ERROR)


def test_a_baseline_gets_its_own_columns(run):
    for name in "ab":
        column = keras.Input((1,), name=name)
        network = keras.Model({name: column}, layers.Dense(1, "sigmoid")(column))
        network.set_weights([np.ones((1, 1)), np.full(1, -1.5)])
        network.save(f"{name}.keras")
    pd.DataFrame({"a": X[:, 0], "b": X[:, 0] + 0.5, "label": Y == 0}).to_csv("t.csv", index=False)
    assert run("certify a.keras t.csv --held-out --baseline b.keras")[0] == 0
    expected = np.mean((X[:, 0] > 1) != (Y == 0))
    assert issued(kpb.CertifiedMetrics).terms["baseline_error"] == pytest.approx(expected)
