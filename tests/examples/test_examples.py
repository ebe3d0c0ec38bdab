import re

import bayesian_regression
import demo
import deployment
import housing
import keras
import mnist
import numpy as np
import pandas as pd
import pytest
import release_gate
import wide_networks
from helpers import mnist_setup, runs
from sklearn.datasets import load_digits

import keras_pacbayes as kpb
from keras_pacbayes.cli.commands import main


@pytest.fixture(scope="module")
def digits_file(tmp_path_factory):
    """scikit-learn's digits, enlarged to MNIST's size."""
    digits = load_digits()
    x = np.pad(np.kron(digits.images, np.full((3, 3), 15)), ((0, 0), (2, 2), (2, 2))).astype(
        "uint8"
    )
    path = tmp_path_factory.mktemp("data") / "mnist.npz"
    np.savez(
        path,
        x_train=x[:400],
        y_train=digits.target[:400],
        x_test=x[-200:],
        y_test=digits.target[-200:],
    )
    return path


@pytest.mark.slow
def test_demo(tmp_path, capsys):
    certificate = demo.main(tmp_path, epochs=12)
    percentages = re.findall(r"is at most ([\d.]+)%", capsys.readouterr().out)
    assert 60 > float(percentages[0]) > 2 * float(percentages[1])
    assert kpb.Certificate.load(tmp_path / "certificate.json") == certificate
    assert (tmp_path / "training.png").read_bytes().startswith(b"\x89PNG")
    assert list((tmp_path / "logs").rglob("events.*"))


@pytest.mark.slow
def test_bayesian_regression(tmp_path):
    assert 0.87 < bayesian_regression.main(tmp_path, epochs=60) < 0.97
    assert (tmp_path / "regression.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_mnist_example(digits_file, tmp_path):
    arguments = ["--data", digits_file, "--out", tmp_path, "--prior-epochs", 15, "--epochs", 1]
    certificate = mnist.main(list(map(str, arguments)))
    assert (certificate.n, certificate.delta) == (120, 0.035)
    assert certificate.bound < 0.8
    options = ["--mnist-run", tmp_path, "--data", digits_file.parent, "--out", tmp_path]
    deployment.main(list(map(str, [*options, "--error", 0.5, "--rejection-rate", 0.4])))
    shipped = keras.saving.load_model(tmp_path / "certified.keras")
    assert kpb.verify(kpb.Certificate.load(tmp_path / "certificate.json"), shipped)
    assert (tmp_path / "report.html").read_text().count("<img") == 4


@pytest.mark.slow
def test_the_release_gate_passes_a_good_file_and_stops_at_a_stricter_rule(tmp_path):
    assert release_gate.main(tmp_path) == 0
    found = kpb.CertifiedMetrics.load(tmp_path / "metrics.json")
    assert found["sensitivity", "faulty", "site", "island"].rows_needed > 100
    assert found.digests["file"] in (tmp_path / "metrics.html").read_text()
    assert main(["verify", str(tmp_path / "metrics.json"), "--require", "precision>=0.9"]) == 1


def test_shifts_move_images_whole():
    images = np.zeros((200, 28, 28, 1))
    images[:, 10, 20] = 1
    _, down, right, _ = np.nonzero(mnist_setup.shifted(images, np.random.default_rng(0)))
    assert len(down) == 200
    assert set(down) == set(range(8, 13))
    assert set(right) == set(range(18, 23))


def test_wider_networks_stay_closer_to_linear():
    narrow, wide = wide_networks.main(["--widths", "16", "1024", "--seeds", "1"])
    assert (wide[2:] < narrow[2:] / 3).all()


@pytest.mark.slow
def test_housing_from_a_file_with_blanks_and_text(tmp_path):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.uniform(1, 9, (1500, 8)), columns=housing._NUMBERS)
    table["ocean_proximity"] = generator.choice(["INLAND", "<1H OCEAN"], 1500)
    table["median_house_value"] = 4e4 * table.median_income + 1e5 * (table.ocean_proximity < "A")
    table.loc[::9, "total_bedrooms"] = np.nan
    table.to_csv(tmp_path / "housing.csv", index=False)
    options = ["--data", str(tmp_path / "housing.csv"), "--out", str(tmp_path / "out")]
    certificate = housing.main([*options, "--prior-epochs", "15"])
    assert certificate.bound < table.median_house_value.var()

    with pytest.raises(ValueError, match="trained on other rows"):
        runs.pin_rows(tmp_path / "out", "prior", (np.ones(3), np.ones(3)))

    table.to_csv(tmp_path / "commas.csv", index=False, decimal=",")
    with pytest.raises(ValueError, match=r"line 2: longitude is .* decimal point"):
        housing.load_housing(tmp_path / "commas.csv")


def test_a_missing_download_is_told_in_one_line(monkeypatch, tmp_path):
    def offline(*_, **__):
        raise AssertionError("Manual directory is empty.\nInstructions: ...")

    monkeypatch.setattr("tensorflow_datasets.load", offline)
    with pytest.raises(SystemExit, match=r"^error: .* cannot provide mnist: Manual .*--data\.$"):
        runs.script(lambda: mnist.main(["--out", str(tmp_path)]))


def test_housing_from_scikit_learns_columns(monkeypatch):
    district = np.array([[8.0, 41, 7, 1, 300, 2.5, 37.9, -122.2]]), np.array([5.00001])
    monkeypatch.setattr(housing.datasets, "fetch_california_housing", lambda **_: district)
    x, y = housing.load_housing(None)
    assert x["numbers"].tolist() == [[-122.2, 37.9, 41, 8, 120, 840, 120, 300]]
    assert y.tolist() == [housing.HIGHEST_VALUE]
