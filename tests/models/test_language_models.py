"""Causal language models from keras-hub. NumPy on the Task's own `predict` is the oracle."""

import keras
import keras_hub
import numpy as np
import pytest
import tensorflow as tf
from hub_tasks import LANGUAGE_MODELS, SIZE, gemma, gpt2, reviews
from scipy.special import softmax
from support import certify, compiled, move_posterior

import keras_pacbayes as kpb
from keras_pacbayes.models.record import mean_of

pytestmark = pytest.mark.slow

DOCUMENTS = reviews(60)[0]


def per_document(task, documents, score):
    _, labels, mask = keras.tree.map_structure(np.asarray, task.preprocessor(documents))
    values = score(task.predict(documents, verbose=0), labels)
    return np.mean((values * mask).sum(axis=1) / mask.sum(axis=1))


def wrong(logits, labels):
    return logits.argmax(-1) != labels


def log_loss(logits, labels):
    return -np.log(np.take_along_axis(softmax(logits, -1), labels[..., None], -1)[..., 0])


def always_predicts_padding():
    task = gpt2()
    norm, embeddings = task.backbone.layer_norm, task.backbone.token_embedding.embeddings
    norm.gamma.assign(np.zeros(16))
    norm.beta.assign(1e4 * embeddings.numpy()[0])
    return task


@pytest.mark.parametrize("name", [pytest.param("gpt2", marks=pytest.mark.backend), "gemma"])
def test_adapters_learn_and_the_export_generates(name, tmp_path):
    task = LANGUAGE_MODELS[name]()
    task.compile(sampler="greedy")
    model = compiled(kpb.add_lora(task, prior_source="pretrained"), 10**6)
    model.fit(DOCUMENTS, epochs=10, verbose=0, validation_split=0.1)
    certificate = certify(model, DOCUMENTS, predictor="draw")
    assert (certificate.n, certificate.unit) == (60, "example")
    assert certificate.empirical_risk < per_document(task, DOCUMENTS, wrong)

    kpb.export(model, certificate).save(tmp_path / "task.keras")
    shipped = keras.saving.load_model(tmp_path / "task.keras")
    assert type(shipped) is type(task)
    assert per_document(shipped, DOCUMENTS, wrong) == pytest.approx(certificate.empirical_risk)
    assert kpb.verify(certificate, shipped, DOCUMENTS)
    assert shipped.generate("good", max_length=10).startswith("good")


@pytest.mark.backend
def test_generate_follows_the_posterior_mean():
    task, texts = gpt2(), []
    task.compile(sampler="greedy")
    model = kpb.make_stochastic(task, prior_source="untrained")
    for seed in range(2):
        move_posterior(model, size=3, seed=seed)
        texts.append(model.generate("good", max_length=6, stop_token_ids=None))
        # The start token and g, oo, d fill four places, so the fourth output is the first new one.
        first = model.predict(["good"], verbose=0)[0, 3].argmax()
        assert texts[-1][4:].startswith(task.preprocessor.tokenizer.detokenize([int(first)]))
    assert texts[0] != texts[1]


def test_padding_is_never_scored_however_the_rows_come():
    """Scoring it would certify about 50% for a model that gets every real token wrong."""
    task = always_predicts_padding()
    x, y, mask = keras.tree.map_structure(np.asarray, task.preprocessor(DOCUMENTS))
    assert wrong(task.predict(DOCUMENTS, verbose=0), y).mean() < 0.7
    texts = tf.data.Dataset.from_tensor_slices(DOCUMENTS)
    triples = tf.data.Dataset.from_tensor_slices((x, y, mask))
    for rows in [
        (DOCUMENTS,),
        (texts,),
        (triples.batch(8),),
        (triples,),
        (x, y),
    ]:
        assert kpb.holdout_bound(task, *rows).empirical_risk == pytest.approx(1)
    own_label = kpb.losses.ZeroOne(ignore_label=5)
    assert kpb.holdout_bound(task, DOCUMENTS, loss=own_label).empirical_risk == pytest.approx(1)

    model = compiled(kpb.add_lora(task, prior_source="pretrained"), 60)
    assert certify(model, DOCUMENTS).empirical_risk == pytest.approx(1)
    for rows in [(DOCUMENTS,), (triples.batch(8),), (x, y)]:
        model.evaluate(*rows, verbose=0)
        with pytest.warns(UserWarning, match="has not learnt"):
            model.fit(*rows, verbose=0)
        assert mean_of("error", model.bound_state.totals()) == pytest.approx(1)
    task.preprocessor = None
    assert kpb.holdout_bound(task, triples.batch(8)).empirical_risk == pytest.approx(1)


def test_a_real_token_with_the_padding_id_and_a_prompt_mask_are_honoured():
    task, documents = always_predicts_padding(), [f"a! {each[:12]}" for each in DOCUMENTS]
    expected = per_document(task, documents, wrong)
    assert expected < 1
    found = kpb.holdout_bound(task, documents, duplicates="natural")
    assert found.empirical_risk == pytest.approx(expected)
    x, y, mask = keras.tree.map_structure(np.array, task.preprocessor(documents))
    mask[:, :3] = False
    answers = tf.data.Dataset.from_tensor_slices((x, y, mask)).batch(8)
    found = kpb.holdout_bound(task, answers)
    assert found.empirical_risk == pytest.approx(1)
    assert found.quantity.startswith("error rate, not counting masked positions")
    assert "new rows are tokenized, labelled and masked exactly as these were" in found.provisos


def test_a_decoders_padding_is_found_whatever_its_id():
    backbone = keras_hub.models.BartBackbone(8, **SIZE, max_sequence_length=8)
    task, generator = keras_hub.models.BartSeq2SeqLM(backbone, None), np.random.default_rng(0)
    mask = np.arange(8) < generator.integers(2, 6, (40, 1))
    tokens = np.where(mask, generator.integers(2, 8, mask.shape), 1)
    x = {"token_ids": tokens[:, :-1], "padding_mask": mask[:, :-1]}
    x = {f"{side}_{name}": x[name] for side in ("encoder", "decoder") for name in x}
    losses = log_loss(task.predict(x), tokens[:, 1:])
    expected = np.mean(np.average(losses, axis=1, weights=mask[:, 1:]))
    loss = kpb.losses.FlooredCrossEntropy(1e-6)
    found = kpb.holdout_bound(task, x, tokens[:, 1:], loss=loss, duplicates="natural")
    assert found.empirical_risk == pytest.approx(expected, rel=1e-5)


def test_the_statement_names_the_tokens_that_count():
    statement = " ".join(str(kpb.holdout_bound(gemma(), DOCUMENTS)).split())
    assert (
        "the model's next-token error rate, not counting padding, averaged within each example, "
        "over at most its first 12 tokens, on new data"
    ) in statement


def test_the_log_loss_is_that_of_the_export(tmp_path):
    model = move_posterior(kpb.add_lora(gemma(), prior_source="pretrained"))
    loss = kpb.losses.FlooredCrossEntropy(0.5)
    certificate = certify(model, DOCUMENTS, predictor="draw", loss=loss)
    kpb.export(model, certificate).save(tmp_path / "task.keras")
    shipped = keras.saving.load_model(tmp_path / "task.keras")
    assert per_document(shipped, DOCUMENTS, log_loss) == pytest.approx(certificate.empirical_risk)
    assert type(shipped.task) is type(model.network.base)
    assert shipped.generate("good", max_length=10).startswith("good")
    found = kpb.verify(certificate, shipped, DOCUMENTS)
    assert found
    assert not found.cautions


def test_one_call_on_documents():
    documents = reviews(200)[0]
    options = {"prior_source": "untrained", "predictor": "draw", "verbose": False}
    model, certificate = kpb.fit_and_certify(gemma(), documents, **options)
    held_out, _ = kpb.split(documents, None, certificate.terms["prior_fraction"])[1]
    measured = per_document(kpb.export(model, certificate), held_out, wrong)
    assert measured == pytest.approx(certificate.empirical_risk)
    assert measured < per_document(gemma(), held_out, wrong) - 0.05  # Most words are random.

    rows = tf.data.Dataset.from_tensor_slices(documents).batch(16)
    streamed = kpb.fit_and_certify(gemma(), rows, epochs=1, **options)[1]
    assert streamed.digests["data"] == certificate.digests["data"]


def test_a_learnt_prior_knows_its_documents():
    (first, _), (second, _) = kpb.split(DOCUMENTS)
    model = kpb.add_lora(gemma(), prior_source="pretrained")
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(first, verbose=0)
    model = kpb.add_lora(model, prior_data=first)
    assert certify(model, second).n == 30
    with pytest.raises(kpb.CertificationError, match="30 of the 60 rows have inputs"):
        certify(model, DOCUMENTS)


def test_bad_calls_name_their_cause():
    task = gemma()
    x, y, mask = keras.tree.map_structure(np.asarray, task.preprocessor(DOCUMENTS))
    with pytest.raises(ValueError, match="Leave `y` out"):
        kpb.holdout_bound(task, DOCUMENTS, np.zeros(60))
    with pytest.raises(ValueError, match="its next token"):
        kpb.holdout_bound(task, x, x["token_ids"])
    with pytest.raises(ValueError, match="a weight of 0 or 1"):
        kpb.holdout_bound(task, tf.data.Dataset.from_tensor_slices((x, y, mask / 2)).batch(8))
    with pytest.raises(ValueError, match="scoring a language model's padding"):
        kpb.holdout_bound(task, DOCUMENTS, loss=lambda y, logits: np.zeros(len(y)))
