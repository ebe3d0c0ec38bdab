"""Fine-tunes GPT-2 with stochastic LoRA on a GLUE task or on your own text, and certifies it.

python examples/gpt2_lora.py --task sst2
python examples/gpt2_lora.py --data reviews.csv --text-column text --label-column label
"""

import os

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Faster matrix products on a CPU.

import keras
import keras_nlp
import numpy as np
from helpers import runs, text_data
from helpers.text_data import GLUE, Task, Texts
from keras import ops

import keras_pacbayes as kpb

PRESETS = {
    "cpu": {
        "rows": 10_000,
        "length": 96,
        "batch_size": 16,
        "prior_fraction": 0.7,
        "prior_epochs": 4.0,
        "prior_rate": 1e-3,
        "epochs": 0.15,
        "rate": 1e-3,
    },
    # One pass from the pretrained weights. 0 rows stands for all of them.
    "paper": {
        "rows": 0,
        "length": 128,
        "batch_size": 32,
        "prior_fraction": 0.0,
        "prior_epochs": 0.0,
        "prior_rate": 0.0,
        "epochs": 10.0,
        "rate": 2e-5,
    },
}
# SST-2 has many short rows, so its prior sees more of them, once each.
SST2_ON_A_CPU = {"rows": 30_000, "batch_size": 32, "prior_fraction": 0.8, "prior_epochs": 1.0}

# After a split, both bounds are issued. The hold-out bound is usually the lower, and gets most.
_HOLDOUT_SHARE_OF_DELTA = 0.9
_STEPS_PER_CHECKPOINT = 50


def verbalized(backbone: keras.Model, tokens: list[int]) -> keras.Model:
    """The language model's logits for `tokens` alone, at the last real position."""
    inputs = backbone.input
    last = ops.sum(inputs["padding_mask"], axis=1) - 1
    hidden = ops.take_along_axis(backbone(inputs), ops.reshape(last, (-1, 1, 1)), axis=1)[:, 0]
    head = keras.layers.Dense(len(tokens), use_bias=False, name="verbalizer")
    network = keras.Model(inputs, head(hidden))
    head.kernel.assign(backbone.token_embedding.embeddings.numpy()[tokens].T)
    return network


def load(options: runs.Options) -> tuple[Task, Texts, Texts]:
    if not options.text_column:
        parts = ("train", "validation")
        train, test = (
            text_data.load_glue(options.task, part, options.data, options.tfds_dir)
            for part in parts
        )
        return GLUE[options.task], train, test
    if options.data is None:
        raise ValueError("--text-column needs a file. Pass --data.")
    texts, classes = text_data.read_texts(options.data, options.text_column, options.label_column)
    print("Rows by label:", dict(zip(classes, np.bincount(texts.labels).tolist(), strict=True)))
    if len(options.words or classes) != len(classes):
        raise ValueError(f"--words needs one word for each of the labels {classes}, in that order.")
    prompt = ["", *["\n"] * (len(options.text_column) - 1), f"\n{options.question}"]
    train_rows, test_rows = kpb.split(*texts, 0.9, options.seed, duplicates=options.duplicates)
    task = Task(options.text_column, prompt, options.words or classes)
    return task, Texts(*train_rows), Texts(*test_rows)


def parse(argv: list[str] | None) -> runs.Options:
    parser = runs.parser(__doc__, "gpt2_lora", PRESETS["cpu"])
    add = parser.add_argument
    add("--task", choices=GLUE, default="sst2")
    add("--model", default="hf://openai-community/gpt2", help="a keras-hub preset or folder")
    add("--text-column", action="append", help="of your own file; repeat for pairs of texts")
    add("--label-column", default="label")
    add("--words", nargs="+", help="a word for each label, in the labels' sorted order")
    add("--passes", type=int, help="evaluations of each certified row")
    add("--question", default="Label:", help="what the prompt ends with")
    add("--duplicates", choices=("copies", "natural"), help="what repeated texts are, if known")
    add("--tries", type=int, default=1, help="runs on these rows that you may choose among")
    options = parser.parse_args(argv)
    if options.tries < 1:
        raise ValueError(f"--tries must be at least 1. Received: {options.tries}")
    preset = PRESETS[options.preset]
    if options.preset == "cpu" and is_sst2(options):
        preset = preset | SST2_ON_A_CPU
    return runs.start(options, preset)


def is_sst2(options: runs.Options) -> bool:
    return options.task == "sst2" and not options.text_column


def issue(
    model: keras.Model, x: np.ndarray, y: np.ndarray, options: runs.Options
) -> dict[str, kpb.Certificate]:
    """By file name. They hold together, and so the lower one may be quoted."""
    rows = text_data.batches(x, y, 16)
    declared = {"attempts": options.tries, "duplicates": options.duplicates}
    share = _HOLDOUT_SHARE_OF_DELTA if options.prior_fraction else 0
    holdout_delta = round(share * options.delta, 15)  # Or the statement prints 95.4999999999%.
    delta = round(options.delta - holdout_delta, 15)
    found = {
        "certificate": kpb.certify(
            model, rows, delta=delta, passes=options.passes, batch_size=16, **declared
        )
    }
    if holdout_delta:
        found["holdout"] = kpb.holdout_bound(model, rows, delta=holdout_delta, **declared)
    if is_sst2(options):
        # Its training rows are overlapping phrases, and only the held-out ones are whole sentences.
        pool = "SST-2's pool of training phrases"
        found = {name: runs.about_pool(each, pool) for name, each in found.items()}
    return found


def main(argv: list[str] | None = None) -> kpb.Certificate:
    options = parse(argv)
    task, train, test = load(options)

    tokenizer = keras_nlp.models.GPT2Tokenizer.from_preset(options.model)
    on_cpu = options.preset == "cpu"
    backbone = keras_nlp.models.GPT2Backbone.from_preset(
        options.model, dropout=0 if on_cpu else 0.1
    )
    network = verbalized(backbone, text_data.label_tokens(task.words, tokenizer))
    chosen = np.random.default_rng(options.seed).permutation(len(train.labels))[
        : options.rows or None
    ]
    x, y = (
        text_data.prompts(train.cells[chosen], task, tokenizer, options.length),
        train.labels[chosen],
    )

    def train_on(model: keras.Model, stage: str, rows: tuple, epochs: float, rate: float) -> None:
        batches = text_data.batches(rows[0], rows[1], options.batch_size)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        if stage == "posterior":
            loss = kpb.PacBayesLoss(
                model, n=len(rows[1]), shards=8, delta=options.delta, kl_weight=1
            )
        schedule = runs.cosine(rate, epochs * len(batches)) if on_cpu else rate
        model.compile(keras.optimizers.Adam(schedule, beta_2=0.98, epsilon=1e-8), loss)
        runs.pin_rows(options.out, stage, rows)
        rounds = runs.in_rounds(batches.shuffle(len(batches)), epochs, _STEPS_PER_CHECKPOINT)
        runs.fit(model, stage, options.out, **rounds)

    model = kpb.add_lora(network, prior_source="pretrained", seed=options.seed)
    if options.prior_fraction:
        prior_rows, (x, y) = kpb.split(
            x, y, options.prior_fraction, options.seed, duplicates=options.duplicates
        )
        train_on(model, "prior", prior_rows, options.prior_epochs, options.prior_rate)
        model = kpb.add_lora(
            model,
            prior_data=text_data.batches(prior_rows[0], prior_rows[1], 256),
            seed=options.seed,
        )
    train_on(model, "posterior", (x, y), options.epochs, options.rate)
    kpb.save_adapters(model, options.out / "adapters.npz")

    certificates = issue(model, x, y, options)
    for name, each in certificates.items():
        runs.publish(each, options.out / f"{name}.json")
    held_out = text_data.prompts(test.cells, task, tokenizer, options.length)
    test_rows = text_data.batches(held_out, test.labels, 16)
    measured = {
        "Held-out error": runs.gibbs_error(model, test_rows, draws=2),
        "Held-out error of the majority class": np.mean(test.labels != np.bincount(y).argmax()),
        "Held-out error before fine-tuning": runs.plain_error(network, test_rows),
    }
    if "holdout" in certificates:
        measured["Hold-out bound on the prior"] = certificates["holdout"].bound
    runs.finish(certificates["certificate"], options.out, measured)
    return certificates["certificate"]


if __name__ == "__main__":
    runs.script(main)
