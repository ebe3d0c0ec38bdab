"""Fine-tunes GPT-2 on news sentences with LoRA, certifies its next-token loss, and generates text.

Some documents teach the prior. The others train the posterior, and certify it.
Install with `pip install ".[datasets,nlp]"`.
"""

from pathlib import Path

import keras
import keras_nlp
import tensorflow_datasets as tfds

import keras_pacbayes as kpb

PRESET = "hf://openai-community/gpt2"
DOCUMENTS = 2400
SEQUENCE_LENGTH = 40
BATCH_SIZE = 8


def main(
    preset: str = PRESET, out: Path = Path("runs/gpt2_language_model")
) -> list[kpb.Certificate]:
    keras.utils.set_random_seed(0)
    out.mkdir(parents=True, exist_ok=True)

    # Each row must be a document of its own. For pieces of longer ones, pass `groups=`.
    rows = tfds.as_numpy(tfds.load("glue/mrpc", split=f"train[:{DOCUMENTS}]"))
    documents = [row["sentence1"].decode() for row in rows]
    (prior_documents, _), (documents, _) = kpb.split(documents, prior_fraction=1 / 3)

    gpt2 = keras_nlp.models.GPT2CausalLM.from_preset(preset)
    gpt2.preprocessor.sequence_length = SEQUENCE_LENGTH

    # The prior: adapters trained in the ordinary way. The labels are the texts' next tokens.
    model = kpb.add_lora(gpt2, rank=4, prior_source="pretrained")
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(prior_documents, batch_size=BATCH_SIZE)

    # A log loss has no limit, so what is certified gives every token at least 1% / 50,257.
    log_loss = kpb.losses.FlooredCrossEntropy(smoothing=0.01)

    # The posterior: new adapters centred on those, trained on the bound.
    model = kpb.add_lora(model, prior_data=prior_documents)
    model.compile("adam", kpb.PacBayesLoss(model, n=len(documents), loss=log_loss))
    model.fit(documents, batch_size=BATCH_SIZE, steps_per_epoch=20)

    # Both are of the same draw. With half of delta each, they hold together at 95%.
    of_log_loss = kpb.certify(
        model, documents, loss=log_loss, predictor="draw", method="chernoff", delta=0.025
    )
    of_errors = kpb.certify(model, documents, loss="zero_one", predictor="draw", delta=0.025)
    for name, certificate in {"log_loss": of_log_loss, "errors": of_errors}.items():
        print(certificate, end="\n\n")
        certificate.save(out / f"{name}.json")

    before = kpb.holdout_bound(gpt2, documents, loss=log_loss).empirical_risk
    print(f"GPT-2's measured log loss on these documents was {before:.3f} nats per token.")
    print(f"The certified one is at most {of_log_loss.bound:.3f}.")

    # An ordinary GPT2CausalLM. `of_log_loss` would give one with the floor built in.
    tuned = kpb.export(model, of_errors)
    tuned.save(out / "gpt2.keras")
    print(tuned.generate("The company said", max_length=SEQUENCE_LENGTH))
    return [of_log_loss, of_errors]


if __name__ == "__main__":
    main()
