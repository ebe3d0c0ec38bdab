"""Converts, trains, saves, loads and certifies full-size stock networks on a few random rows."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_pacbayes as kpb

_ROWS = 8


def gpt2() -> keras.Model:
    import keras_hub

    backbone = keras_hub.models.GPT2Backbone.from_preset("hf://distilbert/distilgpt2")
    return keras.Model(backbone.input, keras.layers.Dense(10)(backbone(backbone.input)[:, -1]))


def check(name: str) -> None:
    keras.utils.set_random_seed(0)
    generator, started = np.random.default_rng(0), time.monotonic()
    x: Any
    if name == "GPT2":
        tokens = generator.integers(50_000, size=(_ROWS, 8))
        network, x = gpt2(), {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}
    else:
        build = getattr(keras.applications, name)
        network, x = (
            build(weights=None, input_shape=(32, 32, 3), classes=10),
            generator.random((_ROWS, 32, 32, 3)),
        )
    y = generator.integers(10, size=_ROWS)
    model = kpb.make_stochastic(network, prior_source="pretrained")
    np.testing.assert_allclose(model(x), network(x), rtol=1e-3, atol=1e-5)
    model.compile("sgd", kpb.PacBayesLoss(model, _ROWS, shards=2))
    model.fit(x, y, verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.keras"))
        loaded = keras.saving.load_model(Path(folder, "model.keras"))
    certificate = kpb.certify(loaded, x, y, passes=1, verbose=False)
    if not certificate.kl == model.kl() > 0:
        raise SystemExit(f"{name}: the KL was {model.kl()}, and is {certificate.kl} after loading.")
    sizes = f"{len(model.distributions)} | {model.stochastic_size():,}"
    print(f"| {name} | {sizes} | {time.monotonic() - started:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=["ResNet50", "DenseNet121", "EfficientNetB0", "GPT2"]
    )
    print("| Network | Stochastic layers | Stochastic weights | Seconds |")
    for network_name in parser.parse_args().names:
        check(network_name)
