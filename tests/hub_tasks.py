"""Tiny keras-hub Tasks with random weights, and rows that they can learn."""

import io
import string

import keras_hub
import numpy as np
import sentencepiece

models = keras_hub.models

WORDS = ["good", "bad", *(f"{a}{b}" for a in "klmnp" for b in "aeiou")]
SIZE = {"num_layers": 1, "num_heads": 2, "hidden_dim": 16, "intermediate_dim": 16}
LENGTH = 12


def reviews(count, seed=0):
    """Distinct texts of unequal length. The first word is the label."""
    generator, texts = np.random.default_rng(seed), {}
    while len(texts) < count:
        label = generator.integers(2)
        others = generator.choice(WORDS[2:], generator.integers(2, 6))
        texts[" ".join([WORDS[label], *others])] = label
    return list(texts), np.array(list(texts.values()))


def pictures(count, seed=0):
    """Larger than the backbones take. Those of class 1 are redder."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(2, size=count)
    images = generator.integers(150, size=(count, 12, 12, 3))
    images[..., 0] += 100 * labels[:, None, None]
    return images.astype("uint8"), labels


def lively(task):
    """keras-hub's small first weights pass almost nothing on, unlike a pretrained backbone."""
    generator = np.random.default_rng(0)
    for weight in task.backbone.weights:
        if len(weight.shape) > 1 and weight.name != "bias":
            weight.assign(generator.normal(0, 0.3, weight.shape))
    return task


def word_pieces(kind, **options):
    return kind(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS], **options)


def bert(**options):
    tokenizer = word_pieces(models.BertTokenizer, **options)
    preprocessor = models.BertTextClassifierPreprocessor(tokenizer, sequence_length=LENGTH)
    backbone = models.BertBackbone(32, **SIZE, max_sequence_length=32)
    return models.BertTextClassifier(backbone, 2, preprocessor)


def distilbert():
    """Its head has two layers, and its backbone two inputs."""
    tokenizer = word_pieces(models.DistilBertTokenizer)
    preprocessor = models.DistilBertTextClassifierPreprocessor(tokenizer, sequence_length=LENGTH)
    backbone = models.DistilBertBackbone(32, **SIZE, max_sequence_length=32)
    return models.DistilBertTextClassifier(backbone, 2, preprocessor)


def vit():
    converter = keras_hub.layers.ViTImageConverter((8, 8), scale=1 / 127.5, offset=-1)
    backbone = models.ViTBackbone((8, 8, 3), (4, 4), 1, 2, hidden_dim=16, mlp_dim=16)
    preprocessor = models.ViTImageClassifierPreprocessor(converter)
    return models.ViTImageClassifier(backbone, 2, preprocessor, pooling="gap")


def gpt2():
    """Its tokens are mostly letters. Like the real one, it pads with a real token, "!"."""
    tokens = ["!", *string.ascii_letters, *string.digits, *"?:ĊĠ", "oo", "<|endoftext|>"]
    tokens += ["ĠN", "ĠY"]
    tokenizer = models.GPT2Tokenizer(
        {token: i for i, token in enumerate(tokens)}, ["o o", "Ġ N", "Ġ Y"]
    )
    preprocessor = models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=2 * LENGTH)
    backbone = models.GPT2Backbone(len(tokens), **SIZE, max_sequence_length=64)
    return models.GPT2CausalLM(backbone, preprocessor)


def gemma():
    """It has a SentencePiece tokenizer, and projections whose kernels are laid out differently."""
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(WORDS),
        model_writer=proto,
        model_type="WORD",
        vocab_size=len(WORDS) + 4,
        minloglevel=2,
        **{"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3},
        **{"pad_piece": "<pad>", "bos_piece": "<bos>", "eos_piece": "<eos>"},
    )
    tokenizer = models.GemmaTokenizer(proto.getvalue())
    preprocessor = models.GemmaCausalLMPreprocessor(tokenizer, sequence_length=LENGTH)
    backbone = models.GemmaBackbone(len(WORDS) + 4, 1, 2, 1, 16, 16, head_dim=4)
    return models.GemmaCausalLM(preprocessor=preprocessor, backbone=backbone)


CLASSIFIERS = {"bert": (bert, reviews), "distilbert": (distilbert, reviews), "vit": (vit, pictures)}
LANGUAGE_MODELS = {"gpt2": gpt2, "gemma": gemma}
