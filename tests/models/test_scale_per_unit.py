"""Dense layers in which the weights into a unit share one scale."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy import stats
from support import as_if_fitted, certify, compiled, linear, mlp, move_posterior, untrained
from support_numpy import blobs

import keras_pacbayes as kpb
from keras_pacbayes.models.predictors import exact_draw
from keras_pacbayes.models.views import as_stochastic

X, Y = blobs(64)


def converted(shared):
    return compiled(untrained(mlp(layers.Dense(5)), scale_per_unit=shared), 64)


def by_hand(shared):
    stack = [kpb.layers.Dense(units, scale_per_unit=shared) for units in (5, 3)]
    return compiled(keras.Sequential([keras.Input((4,)), *stack]), 64)


def sharing(model):
    return [each.scale_per_unit for each in as_stochastic(model).distributions]


def test_wide_dense_layers_share_by_default():
    def network():
        return mlp(layers.Dense(512), layers.Dense(256))

    assert sharing(untrained(network())) == [False, True, False]
    assert not any(sharing(untrained(network(), scale_per_unit=False)))
    assert not any(sharing(untrained(network(), distribution="laplace")))
    wide = keras.Sequential([keras.Input((512,)), kpb.layers.Dense(256)])
    assert sharing(compiled(wide, 64)) == [True]


@pytest.mark.parametrize("options", [{"distribution": "laplace"}, {"subspace": 4}])
def test_other_families_are_refused(options):
    with pytest.raises(ValueError, match="`scale_per_unit` is for the default Gaussian"):
        untrained(scale_per_unit=True, **options)


@pytest.mark.backend
def test_the_kl_and_the_log_ratio_count_every_weight():
    model = move_posterior(untrained(scale_per_unit=True))
    (each,) = model.distributions
    scales = np.asarray(each.posterior.stddev())[:12].reshape(4, 3)
    assert len(np.unique(scales)) == 3
    assert (scales == scales[0]).all()
    by_tfp = float(each.posterior.kl_divergence(each.prior))
    assert [model.kl(), float(each.kl())] == pytest.approx([by_tfp] * 2, rel=1e-4)
    draw = exact_draw(model, seed=1)
    flat = np.concatenate([value.ravel() for value in draw.values]).astype("f8")
    expected = float(each.posterior.log_prob(flat) - each.prior.log_prob(flat))
    assert draw.log_ratio == pytest.approx(expected, abs=1e-3)


@pytest.mark.backend
def test_the_measured_risk_is_that_of_the_closed_form():
    model = as_if_fitted(linear([1.0, -0.5, 0.3, 0.0], 0.8, scale_per_unit=True))
    (each,), labels = model.distributions, (X[:, 0] > 0).astype(int)
    mean, scale = np.asarray(each.posterior.mean()), np.asarray(each.posterior.stddev())
    margins = (2 * labels - 1) * (X @ mean) / np.linalg.norm(X * scale, axis=1)
    found = certify(model, X, labels, passes=1000)
    assert found.empirical_risk == pytest.approx(stats.norm.cdf(-margins).mean(), abs=0.005)


@pytest.mark.backend
@pytest.mark.slow
@pytest.mark.filterwarnings("error:Skipping variable loading")
@pytest.mark.parametrize("make", [converted, by_hand])
@pytest.mark.parametrize("shared", [False, True])
def test_a_file_decides_which_scales_there_are(make, shared, tmp_path):
    model, other = make(shared), make(not shared)
    model.fit(X, Y, verbose=0)
    model.save_weights(tmp_path / "model.weights.h5")
    other.load_weights(tmp_path / "model.weights.h5")
    other.save(tmp_path / "model.keras")
    for each in (other, keras.saving.load_model(tmp_path / "model.keras")):
        assert sharing(each) == [shared] * 2
        assert as_stochastic(each).digest() == as_stochastic(model).digest()
        assert int(each.optimizer.iterations.numpy()) == 2
    other.fit(X, Y, verbose=0)
    assert as_stochastic(other).kl() > as_stochastic(model).kl()


def test_a_wide_layer_that_was_stored_without_the_setting_has_a_scale_for_each_weight():
    config = kpb.layers.Dense(256).get_config()
    del config["scale_per_unit"]
    (layer := kpb.layers.Dense.from_config(config)).build((None, 512))
    assert not layer.weight_distribution.scale_per_unit


def test_the_next_stage_starts_from_the_shared_scales():
    model = as_if_fitted(untrained(scale_per_unit=True))
    (earlier,), (later,) = model.distributions, kpb.next_stage(model).distributions
    np.testing.assert_allclose(later.prior.stddev(), earlier.posterior.stddev(), 1e-5)


def test_a_model_still_trains_after_a_file_that_does_not_fit(tmp_path):
    other = untrained(mlp(layers.Dense(5), classes=2), scale_per_unit=True)
    other.save_weights(tmp_path / "other.weights.h5")
    model = converted(False)
    with pytest.raises(ValueError, match="could not be loaded"):
        model.load_weights(tmp_path / "other.weights.h5")
    assert np.isfinite(model.fit(X, Y, verbose=0).history["loss"]).all()
