"""Fine-tunes GPT-2 as a sentiment classifier with LoRA, and certifies its error rate.

One `fit` trains on the bound, and the same rows then certify the model.
Install with `pip install ".[datasets,nlp]"`, and watch with `tensorboard --logdir runs`.
"""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import keras_nlp
import numpy as np
import tensorflow_datasets as tfds
from keras import ops

import keras_pacbayes as kpb
from keras_pacbayes.callbacks import BoundMonitor

PRESET = "hf://openai-community/gpt2"
ROWS = 6000
SEQUENCE_LENGTH = 24
WORDS = [" negative", " positive"]


@keras.saving.register_keras_serializable("examples")
class GPT2Classifier(keras_nlp.models.TextClassifier):
    """keras-nlp has no classifier for GPT-2. This one reads the last token of the text."""

    def __init__(self, backbone: keras.Model, preprocessor: keras.Layer, **kwargs: Any) -> None:
        self.backbone = backbone
        self.preprocessor = preprocessor
        self.head = keras.layers.Dense(len(WORDS), use_bias=False, name="head")
        last = ops.reshape(ops.sum(backbone.input["padding_mask"], axis=1) - 1, (-1, 1, 1))
        hidden = ops.take_along_axis(backbone(backbone.input), last, axis=1)
        super().__init__(inputs=backbone.input, outputs=self.head(hidden[:, 0]), **kwargs)


def build_classifier(preset: str) -> GPT2Classifier:
    backbone = keras_nlp.models.GPT2Backbone.from_preset(preset, dropout=0)
    preprocessor = keras_nlp.models.GPT2Preprocessor.from_preset(
        preset, sequence_length=SEQUENCE_LENGTH, add_start_token=False, add_end_token=False
    )
    classifier = GPT2Classifier(backbone, preprocessor)
    # The head scores WORDS as GPT-2 would for its next token, so the prior knows something already.
    tokens = [int(ids[0]) for ids in preprocessor.tokenizer(WORDS)]
    classifier.head.kernel.assign(backbone.token_embedding.embeddings.numpy()[tokens].T)
    return classifier


def prompt(text: str) -> str:
    """The preprocessor cuts from the end, so leave room for the question."""
    return " ".join(text.split()[:16]) + "\nSentiment:"


def main(preset: str = PRESET, out: Path = Path("runs/gpt2_classifier")) -> kpb.Certificate:
    keras.utils.set_random_seed(0)

    pool = list(tfds.as_numpy(tfds.load("glue/sst2", split="train")))
    rows = [pool[i] for i in np.random.default_rng(0).permutation(len(pool))[:ROWS]]
    texts = [prompt(row["sentence"].decode()) for row in rows]
    labels = np.array([row["label"] for row in rows])

    # Only the adapters are drawn and trained. GPT-2's own weights are the prior.
    model = kpb.add_lora(build_classifier(preset), rank=4, prior_source="pretrained")
    model.compile("adam", kpb.PacBayesLoss(model, n=len(texts), shards=8))
    monitor = BoundMonitor(out / "logs")
    model.fit(texts, labels, batch_size=16, epochs=1, callbacks=[monitor])

    # "draw" certifies one fixed set of weights, which `export` merges into an ordinary Task.
    certificate = kpb.certify(model, texts, labels, predictor="draw")
    # The rows are overlapping phrases, so they vouch for their own pool and not for new reviews.
    proviso = "the new data are taken from SST-2's pool of training phrases"
    certificate = dataclasses.replace(certificate, provisos=[*certificate.provisos, proviso])
    print(certificate)
    certificate.save(out / "certificate.json")
    monitor.write_certificate(certificate)
    classifier = kpb.export(model, certificate)
    classifier.save(out / "classifier.keras")

    reviews = ["a warm and funny film", "two hours that I will never get back"]
    scores = classifier.predict([prompt(review) for review in reviews], verbose=0)
    for review, label in zip(reviews, scores.argmax(axis=1), strict=True):
        print(f"{review}:{WORDS[label]}")
    return certificate


if __name__ == "__main__":
    main()
