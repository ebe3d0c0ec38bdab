"""Recent GPUs round the factors of some matrix products to 10 bits. This emulates that."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
from keras import layers, ops
from keras.src import backend
from support import certify, mlp, with_matching_bound

import keras_pacbayes as kpb


@contextlib.contextmanager
def ten_bit_products():
    """As on a GPU, a product with a single row takes another kernel, which does not round."""
    exact = backend.numpy.matmul

    def rounded(first, second):
        if first.shape[-2] == 1:
            return exact(first, second)
        return exact(*(ops.cast(ops.cast(a, "float16"), "float32") for a in (first, second)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend.numpy, "matmul", rounded)
        yield


def deep(depth, classes=10, activation=None):
    hidden = [layers.Dense(48, "relu", kernel_initializer="he_normal") for _ in range(depth)]
    return mlp(*hidden, classes=classes, features=16, activation=activation)


def rows(count, seed, classes=10):
    generator = np.random.default_rng(seed)
    return generator.normal(size=(count, 16)), generator.integers(max(classes, 2), size=count)


@pytest.mark.backend
def test_the_emulation_rounds():
    network, (x, _) = deep(2), rows(8, 0)
    with ten_bit_products():
        rounded = np.asarray(network(x))
    assert 1e-5 < np.abs(rounded - np.asarray(network(x))).max() < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("depth", "classes", "activation"),
    [(1, 10, None), (4, 10, "softmax"), (8, 1, "sigmoid"), (16, 1, None), (32, 10, None)],
)
def test_sound_networks_pass_the_audit(depth, classes, activation):
    network, (x, y) = deep(depth, classes, activation), rows(50, depth, classes)
    with ten_bit_products():
        assert kpb.holdout_bound(network, x, y).n == 50


class Leaky(layers.Layer):
    def call(self, x):
        return x + 0.01 * ops.mean(x, axis=0)


@pytest.mark.backend
def test_a_dependence_on_the_batch_below_the_tolerance_is_still_found():
    with ten_bit_products(), pytest.raises(kpb.CertificationError, match="rest of its batch"):
        kpb.holdout_bound(mlp(Leaky(), features=16, classes=10), *rows(50, 0))


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["zero_one", "brier"])
def test_a_certificate_verifies_on_other_hardware_but_a_forgery_does_not(loss):
    model = kpb.make_stochastic(deep(4), prior_source="pretrained", prior_scale=1e-3)
    x = rows(4000, 0)[0]
    y = np.asarray(model(x)).argmax(1)  # So every prediction that flips adds an error.
    certificate = certify(model, x, y, loss=loss, predictor="draw")
    exact = kpb.holdout_bound(model, x, y, loss=loss)
    with ten_bit_products():
        assert kpb.verify(certificate, kpb.export(model, certificate), x, y)
        found = kpb.verify(exact, model, x, y)
        assert found
        assert loss == "brier" or "Rounding on other hardware" in found.cautions[0]

    y = np.where(np.arange(4000) % 4, y, (y + 1) % 10)
    honest = kpb.holdout_bound(model, x, y, loss=loss)
    forged = with_matching_bound(replace(honest, empirical_risk=honest.empirical_risk - 0.15))
    assert "The certificate records a loss" in kpb.verify(forged, model, x, y).problems[0]


@pytest.mark.backend
def test_costs_are_not_rounded():
    network, (x, y) = deep(0, classes=2), rows(50, 0, classes=2)
    network.set_weights([np.zeros((16, 2)), np.array([1.0, 0])])
    with ten_bit_products():
        found = kpb.holdout_bound(network, x, y, loss=kpb.losses.Cost([[0, 1], [0.10004, 0]]))
    assert found.empirical_risk == pytest.approx(0.10004 * y.mean(), rel=1e-6)
