"""Certifies the per-image pixel error and Dice loss of a U-Net with a pretrained ResNet encoder.

python examples/segmentation.py --preset paper        # Cityscapes, through tensorflow-datasets
python examples/segmentation.py --data camvid.npz

Frames of one video or drive are not independent scenes. All frames are therefore pooled and split
at random, and the certificates speak of that pool only. With your own data, pass `groups=`.
"""

import keras
import keras_hub
import numpy as np
import tensorflow as tf
from helpers import runs
from helpers.architectures import block, standardized
from keras import layers
from sklearn.metrics import jaccard_score

import keras_pacbayes as kpb

PRESETS = {
    "cpu": {
        "encoder": "hf://timm/resnet18.a1_in1k",
        "height": 96,
        "width": 12,
        "prior_epochs": 12,
        "rate": 2e-3,
        "epochs": 1,
    },
    # The paper's ResNet-34 does not load in keras-hub.
    "paper": {
        "encoder": "hf://timm/resnet50.a1_in1k",
        "height": 256,
        "width": 32,
        "prior_epochs": 100,
        "rate": 1e-4,
        "epochs": 2,
    },
}
_BATCH_SIZE = 8
_VOID = 255
_CITYSCAPES_IDS = [7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33]


def load_frames(options: runs.Options) -> tuple[np.ndarray, np.ndarray, int]:
    """Images, masks in which `_VOID` marks unlabelled pixels, and the number of classes."""
    if options.data:
        with np.load(options.data) as file:
            parts = [name[2:] for name in file.files if name.startswith("x_")]
            if not parts or not {"void_id", *(f"y_{part}" for part in parts)} <= set(file.files):
                raise ValueError(f"{options.data} needs arrays `x_train`, `y_train` and `void_id`.")
            x, y = (np.concatenate([file[f"{a}_{part}"] for part in parts]) for a in "xy")
            y = np.where(y == file["void_id"], _VOID, y).astype("uint8")
        return x, y, int(y[y != _VOID].max()) + 1
    size, name = (options.height, 2 * options.height), "cityscapes/semantic_segmentation:1.*.*"
    frames = runs.load_tfds(name, "train+validation", options.tfds_dir).map(
        lambda row: (
            tf.cast(tf.image.resize(row["image_left"], size, "area"), "uint8"),
            tf.image.resize(row["segmentation_label"], size, "nearest")[..., 0],
        )
    )
    x, ids = map(np.stack, zip(*frames.as_numpy_iterator(), strict=True))
    classes = np.full(256, _VOID, "uint8")
    classes[_CITYSCAPES_IDS] = range(len(_CITYSCAPES_IDS))
    return x, classes[ids], len(_CITYSCAPES_IDS)


def unet(encoder: keras.Model, shape: tuple[int, ...], classes: int, width: int) -> keras.Model:
    if shape[0] % 32 or shape[1] % 32:
        raise ValueError(f"The images' sides must be multiples of 32. They are {shape[:2]}.")
    images = keras.Input(shape)
    pyramid = keras.Model(encoder.input, list(encoder.pyramid_outputs.values()), name="encoder")
    *skips, x = pyramid(standardized(images))
    for level, skip in reversed(list(enumerate([None, None, *skips]))):
        x = layers.Conv2DTranspose(width << level, 2, 2)(x)
        x = x if skip is None else layers.Concatenate()([x, skip])
        x = block(block(x, width << level), width << level)
    return keras.Model(images, layers.Conv2D(classes, 1, name="head")(x))


def main(argv: list[str] | None = None) -> kpb.Certificate:
    options = runs.parser(__doc__, "segmentation", PRESETS["cpu"]).parse_args(argv)
    runs.start(options, PRESETS[options.preset])
    x, y, classes = load_frames(options)
    (x, y), (x_test, y_test) = kpb.split(x, y, 0.85, options.seed)
    prior_rows, (x, y) = kpb.split(x, y, 0.5, options.seed)

    encoder = keras_hub.models.Backbone.from_preset(options.encoder)
    network = unet(encoder, x.shape[1:], classes, options.width)
    rate = options.rate
    if options.preset == "cpu":
        encoder.trainable = False
        rate = runs.cosine(rate, options.prior_epochs * len(prior_rows[1]) / _BATCH_SIZE)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=_VOID)
    network.compile(keras.optimizers.Adam(rate), loss)
    runs.fit(network, "prior", options.out, *prior_rows, _BATCH_SIZE, options.prior_epochs)

    # Whatever trained, the head too, becomes stochastic. A head that went on training
    # deterministically, as the paper's does, would learn the certified rows unpaid.
    model = kpb.make_stochastic(network, prior_source="pretrained", prior_data=prior_rows)
    pixel_error, dice = kpb.losses.ZeroOne(ignore_label=_VOID), kpb.losses.Dice(ignore_label=_VOID)
    model.compile(keras.optimizers.Adam(1e-4), kpb.PacBayesLoss(model, len(y), loss=pixel_error))
    runs.fit(model, "posterior", options.out, x, y, _BATCH_SIZE, options.epochs)
    model.save(options.out / "model.keras")

    # With half of delta each, both certificates hold together.
    certificate, dice_certificate = (
        runs.about_pool(
            kpb.certify(model, x, y, delta=options.delta / 2, loss=each, passes=4),
            "this pool of frames",
        )
        for each in (pixel_error, dice)
    )
    runs.publish(certificate, options.out / "certificate.json")
    runs.publish(dice_certificate, options.out / "dice_certificate.json")
    predicted = kpb.sample_predictions(model, x_test, 1, seed=0, batch_size=8)[0].argmax(-1)
    counted = y_test != _VOID
    errors = ((predicted != y_test) & counted).sum(axis=(1, 2)) / counted.sum(axis=(1, 2))
    measured = {
        "Held-out pixel error": errors.mean(),
        "Certificate on the Dice loss": dice_certificate.bound,
        "Held-out mIoU": jaccard_score(y_test[counted], predicted[counted], average="macro"),
    }
    runs.finish(certificate, options.out, measured)
    print("These figures describe this pool of frames, not new scenes. mIoU is not certified.")
    return certificate


if __name__ == "__main__":
    runs.script(main)
