"""Trains and certifies a small network on scikit-learn's handwritten digits, offline."""

import argparse
from pathlib import Path

import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_pacbayes as kpb
from keras_pacbayes.callbacks import BoundMonitor


def main(out: Path, epochs: int = 30) -> kpb.Certificate:
    keras.utils.set_random_seed(0)
    images, digits = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, digits, test_size=0.15, random_state=0)
    (x0, y0), (x1, y1) = kpb.split(x, y, prior_fraction=0.4, seed=0)

    print(f"Learning a prior on {len(x0)} digits, by ordinary training.")
    net = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
    )
    net.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    net.fit(x0, y0, epochs=epochs, verbose=0)

    print(f"Training on the bound with the other {len(x1)}.")
    model = kpb.make_stochastic(net, prior_data=(x0, y0), prior_scale=0.03)
    model.compile(keras.optimizers.Adam(0.003), kpb.PacBayesLoss(model, n=len(x1)))
    history = model.fit(x1, y1, epochs=epochs, callbacks=[BoundMonitor(out / "logs")], verbose=0)

    certificate = kpb.certify(model, x1, y1, delta=0.05)
    print(f"\n{certificate}\n")
    certificate.save(out / "certificate.json")
    kpb.diagnostics.plot_training(history, certificate).savefig(out / "training.png", dpi=110)
    test_error = np.mean(kpb.sample_predictions(model, x_test, 32, seed=0).argmax(-1) != y_test)
    print(f"Error on {len(x_test)} digits that were never used: {test_error:.2%}")
    print(f"Hold-out bound on the prior network: {kpb.holdout_bound(model, x1, y1).bound:.2%}")
    print(f"The certificate and a plot are in {out}. See also: tensorboard --logdir {out / 'logs'}")
    return certificate


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/demo"))
    main(parser.parse_args().out)
