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

    print(f"Training on the bound with {len(x):,} digits, from a random prior.")
    net = keras.Sequential(
        [keras.Input((64,)), kpb.layers.Dense(128, "relu"), kpb.layers.Dense(10)]
    )
    net.compile("adam", kpb.PacBayesLoss(net, n=len(y)))
    monitor = BoundMonitor(out / "logs")
    history = net.fit(x, y, epochs=epochs, callbacks=[monitor], verbose=0)

    certificate = kpb.certify(net, x, y)
    print(f"\n{certificate}\n")
    certificate.save(out / "certificate.json")
    monitor.write_certificate(certificate)
    kpb.diagnostics.plot_training(history, certificate).savefig(out / "training.png", dpi=110)
    test_error = np.mean(kpb.sample_predictions(net, x_test, 32, seed=0).argmax(-1) != y_test)
    print(f"Error on {len(x_test)} digits that were never used: {test_error:.2%}")

    print("\nHolding some of the digits out gives a tighter certificate:")
    plain = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
    )
    _, tighter = kpb.fit_and_certify(plain, x, y, "untrained", epochs=epochs, verbose=False)
    print(str(tighter).splitlines()[0], end="\n\n")
    print(f"The certificate and a plot are in {out}. See also: tensorboard --logdir {out / 'logs'}")
    return certificate


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/demo"))
    main(parser.parse_args().out)
