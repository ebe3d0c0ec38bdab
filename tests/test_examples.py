import demo
import deployment
import keras
import mnist
import mnist_setup
import numpy as np
import pytest
from sklearn.datasets import load_digits

import keras_pacbayes as kpb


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


def test_demo(tmp_path):
    certificate = demo.main(tmp_path, epochs=8)
    assert certificate.bound < 0.2
    assert kpb.Certificate.load(tmp_path / "certificate.json") == certificate
    assert (tmp_path / "training.png").read_bytes().startswith(b"\x89PNG")
    assert list((tmp_path / "logs").rglob("events.*"))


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


def test_shifts_move_images_whole():
    images = np.zeros((200, 28, 28, 1))
    images[:, 10, 20] = 1
    _, down, right, _ = np.nonzero(mnist_setup.shifted(images, np.random.default_rng(0)))
    assert len(down) == 200
    assert set(down) == set(range(8, 13))
    assert set(right) == set(range(18, 23))
