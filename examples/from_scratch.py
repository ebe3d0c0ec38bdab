"""Trains an image classifier from scratch on CIFAR-10, CIFAR-100 or ImageNet, and certifies it.

python examples/from_scratch.py
python examples/from_scratch.py --preset paper --dataset cifar100 --network densenet121

The paper trains in one pass with BatchNormalization live, which no certificate allows. Here its
optimizer and schedule train a prior on part of the rows. `--prior-fraction 0` starts from random
weights instead, and gives the paper's estimates without a certificate.
"""

from typing import Any

import keras
import tensorflow as tf
from helpers import runs
from helpers.architectures import BODIES, classifier
from helpers.image_data import DATASETS, load_images

import keras_pacbayes as kpb

_CPU = {"network": "small-cnn", "batch_size": 128, "prior_fraction": 0.7, "prior_epochs": 20}
_CPU |= {"epochs": 1, "size": 64}
_PAPER = _CPU | {"network": "wrn-28-10", "prior_epochs": 200, "epochs": 2, "size": 224}
_PAPER_IMAGENET = _PAPER | {"network": "resnet50", "batch_size": 256, "prior_epochs": 120}


def paper_optimizer(options: runs.Options, steps: int) -> keras.Optimizer:
    drops, factor = [0.3, 0.6, 0.8], 0.2
    if options.dataset == "imagenet":
        drops, factor = [0.25, 0.5, 0.75], 0.1
    elif options.network == "densenet121":
        drops, factor = [0.5, 0.75], 0.1
    rates = [0.1 * factor**number for number in range(len(drops) + 1)]
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay(
        [int(drop * steps) for drop in drops], rates
    )
    if options.dataset == "imagenet":
        return keras.optimizers.SGD(schedule, 0.9)
    # Keras's decay skips the momentum, which would make the paper's 5e-4 ten times as strong.
    return keras.optimizers.SGD(schedule, 0.9, nesterov=True, weight_decay=5e-3)


def for_training(rows: tf.data.Dataset, count: int, size: int, augment: bool) -> tf.data.Dataset:
    def moved(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        margin = image.shape[0] // 10
        padded = tf.pad(image, [[margin] * 2, [margin] * 2, [0, 0]], "reflect")
        return tf.image.random_flip_left_right(tf.image.random_crop(padded, image.shape)), label

    rows = rows.unbatch().apply(tf.data.experimental.assert_cardinality(count))
    rows = (rows.cache() if rows.element_spec[0].shape[0] <= 64 else rows).shuffle(20_000)
    return (rows.map(moved) if augment else rows).batch(size).prefetch(2)


def count(rows: tf.data.Dataset) -> int:
    return sum(len(labels) for _, labels in rows)


def main(argv: list[str] | None = None) -> kpb.Certificate | None:
    parser = runs.parser(__doc__, "from_scratch", _CPU)
    parser.add_argument("--dataset", choices=DATASETS, default="cifar10")
    options = parser.parse_args(argv)
    on_cpu, is_imagenet = options.preset == "cpu", options.dataset == "imagenet"
    preset: dict[str, Any] = _CPU if on_cpu else _PAPER_IMAGENET if is_imagenet else _PAPER
    if not (on_cpu or is_imagenet) and options.network == "densenet121":
        preset = preset | {"prior_epochs": 300}
    runs.start(options, preset)
    if options.network not in BODIES:
        raise ValueError(f"--network must be one of {', '.join(BODIES)}.")
    rows, test, classes = load_images(options.dataset, options.data, options.tfds_dir, options.size)
    network = classifier(options.network, rows.element_spec[0].shape[1:], classes)

    if options.prior_fraction:
        (prior_rows, _), (rows, _) = kpb.split(rows, None, options.prior_fraction, options.seed)
        runs.pin_rows(options.out, "prior", prior_rows)
        # The paper does not augment CIFAR, but the prior's rows are never certified.
        batches = for_training(
            prior_rows, count(prior_rows), options.batch_size, on_cpu or is_imagenet
        )
        steps = options.prior_epochs * len(batches)
        adam = keras.optimizers.AdamW(runs.cosine(4e-3, steps), weight_decay=0.05)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        network.compile(
            adam if on_cpu else paper_optimizer(options, steps), loss, metrics=["accuracy"]
        )
        runs.fit(network, "prior", options.out, batches, epochs=options.prior_epochs)
        model = kpb.make_stochastic(network, prior_data=prior_rows)
    else:
        model = kpb.make_stochastic(network, prior_source="untrained", train_batch_norm=True)

    n = count(rows)
    model.compile(keras.optimizers.Adam(1e-3), kpb.PacBayesLoss(model, n, delta=options.delta))
    batches = for_training(rows, n, options.batch_size, augment=False)
    runs.fit(model, "posterior", options.out, batches, epochs=options.epochs)
    model.save(options.out / "model.keras")
    measured = {"Held-out error": runs.gibbs_error(model, test)}
    if not options.prior_fraction:
        for method in ("equation3", "algorithm1"):
            print(kpb.estimate(model, rows, method=method, delta=options.delta))
        print(f"Held-out error: {measured['Held-out error']:.4f}")
        return None
    certificate = kpb.certify(model, rows, delta=options.delta)
    runs.publish(certificate, options.out / "certificate.json")
    measured["Hold-out bound on the prior"] = kpb.holdout_bound(
        model, rows, delta=options.delta
    ).bound
    runs.finish(certificate, options.out, measured)
    return certificate


if __name__ == "__main__":
    runs.script(main)
