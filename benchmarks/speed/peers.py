"""The other libraries as contenders. This runs in their environment: peers.py LIBRARY WORK."""

import functools
import sys
import time
from typing import Any
from unittest import mock

import numpy as np
from protocol import BATCH_SIZE, CLASSES, NETWORKS, Network, Round, keras_network, serve, timed_fit

_ROWS = 30_000
_PACBB_BATCH_SIZE = 1000


def tfp_layers(kind: str, name: str) -> Round:
    import tensorflow_probability as tfp
    import tf_keras

    dense, convolution = (getattr(tfp.layers, f"{a}{kind}") for a in ("Dense", "Convolution2D"))
    network = keras_network(tf_keras, NETWORKS[name], dense, convolution)
    network.compile("adam", tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    fit = functools.partial(network.fit, *NETWORKS[name].random_rows(), BATCH_SIZE)
    return timed_fit(tf_keras, fit, time.perf_counter)


def torch_network(kind: str, spec: Network) -> Any:
    from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn
    from torch import nn

    stack, (side, _, width) = [], spec.image
    for filters, size, padded in spec.convolutions:
        stack += [nn.Conv2d(width, filters, size, padding=size // 2 * padded)]
        stack += [nn.ReLU(), nn.MaxPool2d(2)]
        side, width = (side if padded else side - size + 1) // 2, filters
    stack, width = [*stack, nn.Flatten()], side * side * width
    for units in spec.hidden:
        stack, width = [*stack, nn.Linear(width, units), nn.ReLU()], units
    network = nn.Sequential(*stack, nn.Linear(width, CLASSES))
    prior = {"prior_mu": 0.0, "prior_sigma": 1.0, "moped_enable": False}
    dnn_to_bnn(network, {**prior, "posterior_mu_init": 0, "posterior_rho_init": -3, "type": kind})
    return network


def torch_batches(rows: tuple[np.ndarray, np.ndarray], size: int) -> list[tuple[Any, Any]]:
    import torch

    images, labels = torch.tensor(np.moveaxis(rows[0], -1, 1).copy()), torch.tensor(rows[1])
    return list(zip(images.split(size), labels.split(size), strict=True))


def bayesian_torch(kind: str, name: str) -> Round:
    import torch
    from bayesian_torch.models.dnn_to_bnn import get_kl_loss

    network = torch_network(kind, NETWORKS[name])
    batches = torch_batches(NETWORKS[name].random_rows(), BATCH_SIZE)
    optimizer = torch.optim.Adam(network.parameters())

    def step(images: Any, labels: Any) -> float:
        started = time.perf_counter()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(network(images), labels)
        (loss + get_kl_loss(network) / BATCH_SIZE).backward()
        optimizer.step()
        return time.perf_counter() - started

    return lambda: {"seconds": [step(*batch) for batch in batches]}


def pacbb_pass(_: str, name: str) -> Round:
    """One pass of pacbb's Monte Carlo loop.

    Its release lacks the packages with its layers. bayesian-torch's stand in for them, and
    likewise draw all weights for each batch.
    """
    missing = ("distribution", "distribution.utils", "layer", "layer.utils")
    sys.modules.update({f"core.{package}": mock.MagicMock() for package in missing})
    from core.loss import compute_losses, zero_one_loss

    network = torch_network("Reparameterization", NETWORKS[name])
    batches = torch_batches(NETWORKS[name].random_rows(_ROWS), _PACBB_BATCH_SIZE)

    def one_pass() -> dict[str, Any]:
        started = time.perf_counter()
        compute_losses(network, batches, 1, [zero_one_loss], "cpu")
        return {"seconds": [time.perf_counter() - started]}

    return one_pass


if __name__ == "__main__":
    library, _, kind = sys.argv[1].partition(" ")
    build = {"tfp.layers": tfp_layers, "bayesian-torch": bayesian_torch, "pacbb": pacbb_pass}
    make = functools.partial(build[library], kind)
    serve(make, sys.argv[2], lambda: make("tiny")())
