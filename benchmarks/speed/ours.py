"""Plain Keras and keras-pacbayes as contenders: ours.py CONTENDER WORK [MNIST.npz]."""

import functools
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from protocol import BATCH_SIZE, NETWORKS, Round, keras_network, serve, timed_fit

import keras_pacbayes as kpb

_ROWS = 30_000
_SINGLE_ROWS = 50
_GPT2_BATCH = (16, 32)
_DRAWS = 32

_CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def timed(action: Callable[[], object]) -> Round:
    def one_round() -> dict[str, Any]:
        started = time.perf_counter()
        result = action()
        more = result if isinstance(result, dict) else {}
        return {"seconds": [time.perf_counter() - started], **more}

    return one_round


def compiled(model: keras.Model, shards: int = 4) -> keras.Model:
    model.compile("adam", kpb.PacBayesLoss(model, _ROWS, shards=shards))
    return model


def ready_to_fit(contender: str, name: str) -> keras.Model:
    model = keras_network(keras, NETWORKS[name])
    if contender == "plain":
        model.compile("adam", _CROSS_ENTROPY)
        return model
    per_unit = False if contender == "per weight" else None
    return compiled(kpb.make_stochastic(model, prior_source="untrained", scale_per_unit=per_unit))


def training(contender: str, name: str) -> Round:
    model = ready_to_fit(contender, name)
    fit = functools.partial(model.fit, *NETWORKS[name].random_rows(), BATCH_SIZE)
    return timed_fit(keras, fit, time.perf_counter)


def lora(contender: str, _: str) -> Round:
    """GPT-2's architecture with random weights, and the same adapters drawn or not."""
    import keras_hub

    backbone = keras_hub.models.GPT2Backbone(50257, 12, 12, 768, 3072, dropout=0)
    network = keras.Model(backbone.input, keras.layers.Dense(2)(backbone.output[:, -1]))
    model = kpb.add_lora(network, prior_source="pretrained")
    if contender == "plain":
        network.trainable, model = False, model.network
        model.compile("adam", _CROSS_ENTROPY)
    else:
        compiled(model, shards=8)
    tokens = np.random.default_rng(0).integers(50257, size=(2 * _GPT2_BATCH[0], _GPT2_BATCH[1]))
    rows = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}, tokens[:, 0] % 2
    return timed_fit(keras, functools.partial(model.fit, *rows, _GPT2_BATCH[0]), time.perf_counter)


def certifying(contender: str, name: str) -> Round:
    """Against a plain epoch. The Monte Carlo term depends on the error, so the digits are real."""
    with np.load(sys.argv[3]) as file:
        x, y = file["x_train"][..., None].astype("float32") / 255, file["y_train"]
    prior_rows, rows = kpb.split(x, y, 1 - _ROWS / len(y), seed=0)
    network = ready_to_fit("plain", name)
    if contender == "plain":
        return timed(lambda: network.fit(x, y, BATCH_SIZE, verbose=0))
    network.fit(*prior_rows, BATCH_SIZE, epochs=2, verbose=0)
    model = kpb.make_stochastic(network, prior_data=prior_rows)

    def action() -> dict[str, float]:
        found = kpb.certify(model, *rows, verbose=False)
        term, delta = found.breakdown()["monte_carlo"], found.delta_spent["monte_carlo"]
        return {"risk": found.empirical_risk, "term": term, "delta": delta}

    return timed(action)


def row(contender: str, name: str) -> Round:
    """One row at a time with all of its draws, against one plain call."""
    model, (x, _) = keras_network(keras, NETWORKS[name]), NETWORKS[name].random_rows()
    action = model.predict_on_batch
    if contender != "plain":
        watched = kpb.make_stochastic(model, prior_source="untrained")
        watcher = kpb.DriftMonitor.calibrate(watched, x, draws=_DRAWS, held_out=True)
        action = watcher.update if contender == "update" else watcher.classifier.predict
    rounds = [timed(functools.partial(action, one[None])) for one in x[:_SINGLE_ROWS]]
    return lambda: {"seconds": [each()["seconds"][0] for each in rounds]}


def monitor(_: str, network: str) -> Round:
    """Timed from inside, because its cost is below the noise between two runs."""
    from keras_pacbayes.callbacks import BoundMonitor

    model, rows = ready_to_fit("default", network), NETWORKS[network].random_rows(_ROWS // 2)

    def action() -> dict[str, float]:
        spent: list[float] = []

        def clocked(hook: Callable[..., None], *args: Any, **more: Any) -> None:
            spent.extend(timed(lambda: hook(*args, **more))()["seconds"])

        with tempfile.TemporaryDirectory() as folder:
            callback = BoundMonitor(folder)
            for name in (name for name in vars(BoundMonitor) if name.startswith("on_")):
                setattr(callback, name, functools.partial(clocked, getattr(callback, name)))
            model.fit(*rows, BATCH_SIZE, callbacks=[callback], verbose=0)
        return {"inside": sum(spent)}

    return timed(action)


if __name__ == "__main__":
    kind, _, name = sys.argv[2].partition(" ")
    kinds = (training, lora, certifying, row, monitor)
    build: dict[str, Callable[..., Round]] = {each.__name__: each for each in kinds}
    serve(functools.partial(build[kind], sys.argv[1]), name, training("plain", "tiny"))
