"""Certifies the paper's FCN or LeNet-5 on MNIST.

python examples/mnist.py --network lenet5 --prior learnt --data mnist.npz
"""

import argparse
import os
import time
from pathlib import Path

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Faster convolutions on a CPU.

import keras
import numpy as np
from helpers import runs
from helpers.mnist_setup import BATCH_SIZE, cosine_adam, fcn, lenet5, load_mnist, train_prior

import keras_pacbayes as kpb
from keras_pacbayes.callbacks import BoundMonitor


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--network", choices=["fcn", "lenet5"], default="lenet5")
    add("--prior", choices=["learnt", "random"], default="learnt")
    add("--data", type=Path, help="a .npz file; by default MNIST comes from tensorflow-datasets")
    add("--tfds-dir", help="where tensorflow-datasets keeps its files")
    add("--no-augmentation", action="store_true", help="learn the prior without shifts")
    add("--prior-epochs", type=int, default=30)
    add("--epochs", type=int, help="epochs on the bound: 2 with a learnt prior, else 20")
    add("--objective", default="localized")
    add("--delta", type=float, default=0.035)
    add("--seed", type=int, default=0)
    add("--out", type=Path, default=Path("runs/mnist"))
    arguments = parser.parse_args(argv)
    if arguments.data and not arguments.data.is_file():
        parser.error(f"--data: there is no file {arguments.data}")
    return arguments


def main(argv: list[str] | None = None) -> kpb.Certificate:
    options, started = parse_arguments(argv), time.monotonic()
    keras.utils.set_random_seed(options.seed)
    (x, y), (x_test, y_test) = load_mnist(options.data, options.tfds_dir)
    learnt = options.prior == "learnt"
    network = lenet5() if options.network == "lenet5" else fcn(dropout=0.1 if learnt else 0.0)

    if learnt:
        prior_rows, (x, y) = kpb.split(x, y, prior_fraction=0.7, seed=options.seed)
        augment = not options.no_augmentation
        train_prior(network, prior_rows, options.prior_epochs, augment, options.seed)
        model = kpb.make_stochastic(network, prior_data=prior_rows, prior_scale=0.003)
    else:
        model = kpb.make_stochastic(network, prior_source="untrained")

    epochs = options.epochs or (2 if learnt else 20)
    loss = kpb.PacBayesLoss(model, len(x), options.objective, delta=options.delta)
    model.compile(cosine_adam(1e-3, len(x), epochs), loss)
    model.fit(x, y, BATCH_SIZE, epochs, callbacks=[BoundMonitor(options.out / "logs")], verbose=2)

    certificate = kpb.certify(model, x, y, delta=options.delta)
    runs.publish(certificate, options.out / "certificate.json")
    model.save(options.out / "model.keras")
    for method in ("equation3", "algorithm1"):
        print(kpb.estimate(model, x, y, method=method, delta=options.delta))
    if learnt:
        holdout = kpb.holdout_bound(model, x, y, delta=options.delta)
        print(f"Hold-out bound on the prior network: {holdout.bound:.5f}")
    errors = kpb.sample_predictions(model, x_test, draws=32, seed=0).argmax(-1) != y_test
    print(f"Certificate: {certificate.bound:.5f}")
    print(f"Test error, mean of 32 draws: {np.mean(errors):.5f}")
    print(f"Minutes: {(time.monotonic() - started) / 60:.1f}")
    return certificate


if __name__ == "__main__":
    runs.script(main)
