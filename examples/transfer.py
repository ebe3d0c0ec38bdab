"""Certifies a stochastic head on a frozen, pretrained image backbone.

python examples/transfer.py                  # CIFAR-10
python examples/transfer.py --data photos/   # a folder of images for each class
"""

from pathlib import Path

import keras
import keras_hub
import numpy as np
from helpers import runs
from helpers.image_data import as_arrays, load_images
from keras import layers, ops

import keras_pacbayes as kpb

PRESETS = {
    # 0 rows stands for all. DINOv2 was trained at 98 and 224 pixels, and does worse in between.
    "cpu": {"rows": 0, "size": 98, "hidden": 512, "prior_fraction": 0.5, "epochs": 2, "rate": 1e-3},
    # The paper's way: one pass from a random head.
    "paper": {
        "rows": 0,
        "size": 224,
        "hidden": 0,
        "prior_fraction": 0.0,
        "epochs": 100,
        "rate": 1e-3,
    },
}
_BATCH_SIZE = 128
_ROWS_PER_FILE = 1000
_PRIOR_EPOCHS = 20


def feature_extractor(preset: str, size: int) -> keras.Model:
    backbone = keras_hub.models.Backbone.from_preset(preset, image_shape=(size, size, 3))
    images = keras.Input((None, None, 3))
    x = layers.Resizing(size, size, "bicubic")(images) / 255
    x = layers.Normalization(mean=[0.485, 0.456, 0.406], variance=np.square([0.229, 0.224, 0.225]))(
        x
    )
    x = backbone({"images": x} if isinstance(backbone.input, dict) else x)
    # A transformer's class token, or a convolutional network's mean.
    pooled = x[:, 0] if len(x.shape) == 3 else ops.mean(x, axis=(1, 2))
    return keras.Model(images, layers.LayerNormalization(center=False, scale=False)(pooled))


def features(extractor: keras.Model, images: np.ndarray, folder: Path) -> np.ndarray:
    """Computed once for each distinct image, so that copies stay copies, and kept in `folder`."""
    keys = np.array([runs.digest(image) for image in images])
    _, distinct, inverse = np.unique(keys, return_index=True, return_inverse=True)
    folder.mkdir(parents=True, exist_ok=True)
    parts = []
    for start in range(0, len(distinct), _ROWS_PER_FILE):
        chosen = distinct[start : start + _ROWS_PER_FILE]
        path, draft = folder / f"{runs.digest(images[chosen])}.npy", folder / "draft.npy"
        if not path.exists():
            print(f"Features: {start:,} of {len(distinct):,}")
            np.save(draft, extractor.predict(images[chosen], verbose=0))
            draft.replace(path)
        parts.append(np.load(path))
    return np.concatenate(parts)[inverse]


def main(argv: list[str] | None = None) -> kpb.Certificate:
    parser = runs.parser(__doc__, "transfer", PRESETS["cpu"])
    # Not ImageNet, nor any other images that the backbone was trained on.
    parser.add_argument("--dataset", choices=["cifar10", "cifar100"], default="cifar10")
    parser.add_argument("--backbone", default="hf://facebook/dinov2-small")
    parser.add_argument("--tries", type=int, default=1, help="priors tried on these rows in all")
    options = parser.parse_args(argv)
    runs.start(options, PRESETS[options.preset])
    data = load_images(options.dataset, options.data, options.tfds_dir, options.size)
    images, y = as_arrays(data.train, options.rows, options.seed)
    test_images, y_test = as_arrays(data.test, options.rows // 4, options.seed)

    extractor, kept = feature_extractor(options.backbone, options.size), options.out / "checkpoints"
    x, x_test = (
        features(extractor, images, kept / "x"),
        features(extractor, test_images, kept / "test"),
    )
    stack = [keras.Input(x.shape[1:])]
    if options.hidden:
        stack += [layers.Dropout(0.1), layers.Dense(options.hidden, "gelu"), layers.Dropout(0.5)]
    head = keras.Sequential([*stack, layers.Dense(data.classes)])

    def adam(rate: float, rows: int, epochs: int, decay: float | None = None) -> keras.Optimizer:
        schedule = runs.cosine(rate, epochs * rows / _BATCH_SIZE)
        return keras.optimizers.Adam(schedule, weight_decay=decay)

    prior_rows = None
    if options.prior_fraction:
        prior_rows, (x, y) = kpb.split(x, y, options.prior_fraction, options.seed)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        head.compile(adam(2e-3, len(prior_rows[1]), _PRIOR_EPOCHS, 0.3), loss, metrics=["accuracy"])
        runs.fit(head, "prior", options.out, *prior_rows, _BATCH_SIZE, _PRIOR_EPOCHS)
    model = kpb.make_stochastic(
        head, prior_source="pretrained", prior_data=prior_rows, prior_candidates=options.tries
    )
    loss = kpb.PacBayesLoss(model, n=len(y), delta=options.delta)
    model.compile(adam(options.rate, len(y), options.epochs), loss)
    runs.fit(model, "posterior", options.out, x, y, _BATCH_SIZE, options.epochs)

    certificate = kpb.certify(model, x, y, delta=options.delta)
    runs.publish(certificate, options.out / "certificate.json")
    model.save(options.out / "head.keras")
    runs.finish(
        certificate, options.out, {"Held-out error": runs.gibbs_error(model, x_test, y_test)}
    )
    return certificate


if __name__ == "__main__":
    runs.script(main)
