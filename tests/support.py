"""Small Keras models that many tests use. Their data sets are in `support_numpy`."""

import dataclasses
import functools
import itertools
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import keras_pacbayes as kpb
from keras_pacbayes.backend import backend
from keras_pacbayes.backend.keras_private import tf
from keras_pacbayes.backend.reference import run_draws, run_sharded
from keras_pacbayes.backend.tensors import to_tensors
from keras_pacbayes.certificates.certificate import recorded_theorem
from keras_pacbayes.certificates.evidence import loss_scale
from keras_pacbayes.certificates.verification import recorded_measurement
from keras_pacbayes.data.sources import Given
from keras_pacbayes.guarantees.predictor import Effort
from keras_pacbayes.guarantees.reading import Reading, read_unlabelled
from keras_pacbayes.models.meters import MonteCarlo
from keras_pacbayes.models.predictors import Posterior

tensorflow_only = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="specific to the TensorFlow back end"
)
on_torch = keras.backend.backend() == "torch"


def mlp(*hidden, classes=3, features=4, activation=None):
    head = layers.Dense(classes, activation, name="head")
    return keras.Sequential([keras.Input((features,)), *hidden, head])


def untrained(network=None, **options):
    return kpb.make_stochastic(network or mlp(), prior_source="untrained", **options)


def compiled(model, n, rate=0.01, metrics=None, jit_compile="auto", **options):
    loss = kpb.PacBayesLoss(model, n, **options)
    model.compile(keras.optimizers.Adam(rate), loss, metrics=metrics, jit_compile=jit_compile)
    return model


def certify(model, x, y=None, **options):
    passes = {} if options.get("predictor") == "draw" else {"passes": 2}
    return kpb.certify(model, x, y, **{**passes, "verbose": False, **options})


def move_posterior(model, size=0.3, seed=0):
    generator = np.random.default_rng(seed)
    for each in model.distributions:
        for variable in each.trainable_variables:
            is_shift = variable.name.endswith(("shift", "correlations"))
            gain = float(each._gain.numpy()) if is_shift else each._log_scale_gain
            variable.assign(generator.normal(0, size / gain, variable.shape))
    return model


def as_if_fitted(model, **options):
    """A moved posterior, of which the record says that no row moved it."""
    model.record.facts.posterior = move_posterior(model, **options).posterior_digest()
    return model


def set_posterior_mean(distribution, *means):
    unit = float(distribution._unit(np)) * float(distribution._gain.numpy())
    for shift, centre, mean in zip(
        distribution._shifts, distribution.centres(), means, strict=True
    ):
        shift.assign((np.reshape(mean, centre.shape) - centre.numpy()) / unit)


def linear(weights, scale, **options):
    """A binary classifier without a bias, whose prior is N(weights, scale^2)."""
    weights = np.asarray(weights, "float32").reshape(-1, 1)
    network = keras.Sequential([keras.Input((len(weights),)), layers.Dense(1, use_bias=False)])
    network.set_weights([weights])
    return kpb.make_stochastic(network, prior_source="pretrained", prior_scale=scale, **options)


def write_tflite(path, kernel, calibration=None):
    """A linear model. With rows to calibrate on, all of it is in int8."""
    kernel = tf.constant(kernel, tf.float32)
    function = tf.function(lambda x: tf.matmul(x, kernel))
    traced = function.get_concrete_function(tf.TensorSpec((1, len(kernel))))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced])
    if calibration is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([row[None]] for row in calibration)
        converter.inference_input_type = converter.inference_output_type = tf.int8
    Path(path).write_bytes(converter.convert())


def with_matching_bound(certificate):
    """A forgery whose arithmetic is right."""
    bound = recorded_theorem(certificate).bound(recorded_measurement(certificate))
    return dataclasses.replace(certificate, bound=loss_scale(certificate) * bound.value)


def stacked_draws(model, key, count):
    """The reference: `count` whole draws of each of the network's variables."""
    keys = backend.split_key(key, len(model.distributions))
    draws = [each.sample(keys[i], count)[0] for i, each in enumerate(model.distributions)]
    return list(zip(model.centres(), itertools.chain(*draws), strict=True))


def run_shards(model, draws, x, key):
    run = functools.partial(run_draws, model.network, draws, key=key)
    return run_sharded(run, to_tensors(x), draws[0][1].shape[0]).outputs


def monte_carlo(model, x, **options):
    rows = read_unlabelled(Posterior(model), Given(x), Reading(duplicates="natural"))
    return MonteCarlo(Posterior(model).meter(rows, None, Effort()), **options)
