"""The model behind the saving tests. `python tests/stored.py FOLDER` writes a set of fixtures.

Add a folder for each new format, and never rewrite an old one. It includes the metrics, whose
format 1 is in tests/stored_metrics.
"""

import dataclasses
import json
import sys
from pathlib import Path

import keras
import numpy as np
from support import certify, compiled, mlp, move_posterior, on_torch, untrained

import keras_pacbayes as kpb
from keras_pacbayes._files import digest
from keras_pacbayes.certificates.evidence import describe_files
from keras_pacbayes.certificates.metrics.requirements import max_risk, with_requirements


def _rows(first):
    """Free of any random generator, whose stream might change."""
    numbers = np.arange(first, first + 40)
    return (numbers[:, None] * [1, 3, 7, 11] % 101 / 32 - 1.5).astype("float32"), numbers % 3


PRIOR_ROWS, ROWS = _rows(0), _rows(40)


def new_model(seed=0, prior_rows=PRIOR_ROWS, prior_scale=0.1):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    network = mlp(
        layers.Dense(3, name="body"), layers.BatchNormalization(name="norm"), layers.Dropout(0.2)
    )
    model = kpb.make_stochastic(
        network, prior_data=prior_rows, prior_scale=prior_scale, prior_candidates=2
    )
    loss = kpb.losses.BoundedCrossEntropy(0.05)
    return compiled(model, 40, objective="localized", shards=2, loss=loss)


DEFAULT_SCALES = {"converted": keras.layers.Dense, "layers": kpb.layers.Dense}


def with_default_scales(name):
    """Format 1 fixed these scales. tests/stored_defaults has its files."""
    network = keras.Sequential([keras.Input((4,)), DEFAULT_SCALES[name](3, name="head")])
    return compiled(untrained(network), 40, objective="localized")


def lora_base():
    network = mlp()
    network.set_weights([np.arange(12).reshape(4, 3) / 8 - 0.5, np.arange(3) / 4])
    return network


def stream(first, count):
    numbers = np.arange(first, first + count)[:, None]
    return (numbers * [1, 3, 7, 11] % 1009 / 512 - 0.99).astype("float32")


def write_deployment_files(model, folder):
    certify(model, *ROWS, predictor="draw").save(folder / "draw.json")
    monitor = kpb.DriftMonitor.calibrate(model, stream(0, 400), rejection_rate=0.3, draws=4)
    monitor.update(stream(400, 50))
    monitor.save(folder / "monitor.json")
    monitor.classifier.save(folder / "classifier.json")
    adapted = compiled(kpb.add_lora(lora_base(), 2, layers="head", prior_data=PRIOR_ROWS), 40)
    train(adapted)
    certify(adapted, *ROWS, predictor="draw").save(folder / "adapters_draw.json")
    kpb.save_adapters(adapted, folder / "adapters.npz")
    adapted.save(folder / "adapted.keras")


def write_stage(folder):
    """Pins the subspace and the inherited prior."""
    first = compiled(untrained(subspace=6), 40)
    train(first)
    stage = move_posterior(kpb.next_stage(first))
    previous = certify(first, *ROWS, delta=0.02)
    previous.save(folder / "previous.json")
    certify(stage, *PRIOR_ROWS, previous=previous).save(folder / "recursive.json")
    certify(stage, *PRIOR_ROWS, predictor="draw", method="mixture").save(folder / "stage_draw.json")
    stage.save(folder / "stage.keras")


SLICES = {"half": np.repeat(["first", "second"], 20)}


def baseline(rows):
    return rows[:, :3].argmax(axis=1)


def write_metrics(path):
    found = kpb.certify_metrics(
        lora_base(),
        *ROWS,
        ["error", "f1", "auc", "top_2"],
        slices=SLICES,
        baseline=baseline,
        held_out=True,
        class_names=[*"abc"],
        classes="b",
        require=["error<=0.99", "f1@half>=0.9"],
    )
    found.save(path)


def train(model, epochs=2, callbacks=()):
    if on_torch:  # Its dropout has a global generator, which no file holds.
        import torch

        reseed = keras.callbacks.LambdaCallback(on_epoch_begin=lambda i, _: torch.manual_seed(i))
        callbacks = [*callbacks, reseed]
    return model.fit(
        *ROWS, batch_size=20, epochs=epochs, shuffle=False, verbose=0, callbacks=[*callbacks]
    )


def state(model):
    record = model.record
    return {
        "digest": model.digest(),
        "kl": model.kl(),
        "lambda": model.loss.lam,
        "xi": model.loss.xi,
        "loss": repr(model.loss.loss),
        "shards": model.shards,
        "log_priors": model.log_priors(),
        "optimizer": digest([variable.numpy() for variable in model.optimizer.variables]),
        "noise": digest(model.noise.get_weights()),
        "frozen": digest(record.facts.digests),
        "prior_rows": digest([record.prior_rows.inputs]),
        "used_rows": digest([record.used_rows.inputs]),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    model = new_model()
    train(model)
    certificate = with_requirements(certify(model, *ROWS), max_risk(0.5))
    model.save(folder / "model.keras")
    files = describe_files({"model": folder / "model.keras"})
    dataclasses.replace(certificate, files=files).save(folder / "certificate.json")
    model.save_weights(folder / "model.weights.h5")
    (folder / "state.json").write_text(json.dumps(state(model), indent=2) + "\n")
    write_deployment_files(model, folder)
    write_stage(folder)
    write_metrics(folder / "metrics.json")
