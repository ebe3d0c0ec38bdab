"""The long examples at a tiny size, with tensorflow-datasets prepared in its real layouts."""

import functools
import gzip
import inspect
import json

import deployment
import from_scratch
import gpt2_classifier
import gpt2_language_model
import gpt2_lora
import hub_tasks
import keras
import keras_hub
import numpy as np
import pytest
import segmentation
import tensorflow as tf
import tensorflow_datasets as tfds
import transfer
from helpers import architectures, image_data, mnist_setup, text_data
from support import certify
from tensorflow_datasets import features

import keras_pacbayes as kpb

GENERATOR = np.random.default_rng(0)


def pictures(count, size, classes):
    """The brighter the red, the higher the class."""
    labels = np.arange(count) % classes
    images = GENERATOR.integers(60, size=(count, *size, 3))
    images[..., 0] += 190 * labels[:, None, None] // (classes - 1)
    return images.astype("uint8"), labels


@pytest.fixture(scope="module")
def tfds_dir(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("tfds"))

    def store(name, version, layout, splits, config=None):
        parts = {split: tf.data.Dataset.from_tensor_slices(rows) for split, rows in splits.items()}
        layout = features.FeaturesDict(layout)
        tfds.dataset_builders.store_as_tfds_dataset(
            name, version, layout, parts, config, data_dir=folder, disable_shuffling=True
        )

    def labelled(count, size=(32, 32), channels=3, **names):
        images, labels = pictures(count, size, 2)
        more = {key: labels if kind is int else ["a"] * count for key, kind in names.items()}
        return {"image": images[..., :channels], "label": labels, **more}

    def layout(classes, shape=(32, 32, 3), **more):
        label = features.ClassLabel(num_classes=classes)
        return {"image": features.Image(shape=shape), "label": label, **more}

    digits = {split: labelled(12, (28, 28), 1) for split in ("train", "test")}
    store("mnist", "3.0.1", layout(10, (28, 28, 1)), digits)
    splits = {"train": labelled(100, id=str), "test": labelled(10, id=str)}
    store("cifar10", "3.0.2", layout(10, id=features.Text()), splits)
    splits = {split: labelled(12, id=str, coarse_label=int) for split in ("train", "test")}
    coarse = features.ClassLabel(num_classes=20)
    store("cifar100", "3.0.2", layout(100, id=features.Text(), coarse_label=coarse), splits)
    splits = {split: labelled(12, (50, 70), file_name=str) for split in ("train", "validation")}
    store("imagenet2012", "5.1.0", layout(1000, (None, None, 3), file_name=features.Text()), splits)

    def frames(count):
        ids = GENERATOR.choice([0, 7, 26], (count, 64, 128, 1)).astype("uint8")
        images = pictures(count, (64, 128), 2)[0]
        return {"image_id": ["a"] * count, "image_left": images, "segmentation_label": ids}

    city = {
        "image_id": features.Text(),
        "image_left": features.Image(shape=(64, 128, 3)),
        "segmentation_label": features.Image(shape=(64, 128, 1), use_colormap=True),
    }
    splits = {"train": frames(16), "validation": frames(6)}
    store("cityscapes", "1.0.0", city, splits, "semantic_segmentation")
    for name, task in text_data.GLUE.items():
        texts = [f"{('dull', 'great')[i % 2]} film {'number ' * (i % 3)}{i} " for i in range(40)]
        rows = {"idx": np.arange(40, dtype="int32"), "label": np.arange(40) % 2}
        rows |= dict.fromkeys(task.columns, texts)
        glue = {"idx": np.int32, "label": features.ClassLabel(num_classes=2)}
        glue |= {column: features.Text() for column in task.columns}
        few = {key: values[:4] for key, values in rows.items()}
        store("glue", "2.0.0", glue, {"train": rows, "validation": few}, name)
    return folder


def arguments(out, **options):
    pairs = {"out": out, **options}.items()
    return [part for k, v in pairs for part in (f"--{k.replace('_', '-')}", str(v))]


def test_loaders(tfds_dir):
    (x, y), _ = mnist_setup.load_mnist(None, tfds_dir)
    assert (x.shape, y.tolist()) == ((12, 28, 28, 1), [0, 1] * 6)
    for name, classes, size in [("cifar100", 100, 32), ("imagenet", 1000, 35)]:
        data = image_data.load_images(name, None, tfds_dir, 35)
        x, y = image_data.as_arrays(data.test, 0, 0)
        assert (data.classes, x.shape, x.dtype) == (classes, (12, size, size, 3), np.uint8)
        np.testing.assert_array_equal(x[..., 0].mean(axis=(1, 2)) > 120, y)
    for name, task in text_data.GLUE.items():
        texts = text_data.load_glue(name, "train", None, tfds_dir)
        assert texts.cells[1].tolist() == ["great film number 1"] * len(task.columns)
        assert texts.labels.tolist() == [0, 1] * 20


def test_the_centre_crop_keeps_proportions():
    wide = np.zeros((16, 48, 3), np.uint8)
    wide[:, 16:32] = 255
    assert image_data._centre(wide, 14).numpy().min() == 255


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50", "wrn-28-10", "densenet121", "efficientnet-b0"])
def test_architectures(name):
    """benchmarks/large_models.py makes every layer stochastic, which takes minutes."""
    x, y = pictures(8, (8, 8) if name == "wrn-28-10" else (32, 32), 2)
    network = architectures.classifier(name, x.shape[1:], 2)
    assert kpb.holdout_bound(network, x, y, from_logits=True).empirical_risk == pytest.approx(
        np.mean(np.argmax(network(x), -1) != y)
    )


@pytest.mark.slow
def test_from_scratch_resumes_and_feeds_the_detection_example(
    tfds_dir, tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(architectures.BODIES, "small-cnn", tiny_body)
    options = arguments(tmp_path, tfds_dir=tfds_dir, prior_epochs=12, batch_size=8)
    first = from_scratch.main(options)
    assert first.n == 30
    assert list((tmp_path / "logs" / "bound").glob("events.*"))
    capsys.readouterr()
    assert from_scratch.main(options) == first
    assert "Epoch" not in capsys.readouterr().out
    with pytest.raises(ValueError, match="a run with other seed"):
        from_scratch.main([*options, "--seed", "1"])
    deployment.main(arguments(tmp_path, cifar_run=tmp_path, tfds_dir=tfds_dir))
    assert capsys.readouterr().out.count("AUROC") == 3
    assert (tmp_path / "cifar_detection.png").exists()


def tiny_body(images):
    pooled = keras.layers.AveragePooling2D(16)(architectures.standardized(images))
    return architectures.block(pooled, 4)


@pytest.mark.slow
def test_the_papers_one_pass_gives_estimates_only(tfds_dir, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(architectures.BODIES, "resnet50", tiny_body)
    options = {"preset": "paper", "dataset": "imagenet", "size": 32, "prior_fraction": 0}
    assert from_scratch.main(arguments(tmp_path, tfds_dir=tfds_dir, **options)) is None
    assert capsys.readouterr().out.count("This is not a certificate") == 2


@pytest.mark.slow
def test_the_small_cnn_trains_with_the_papers_optimizer():
    network, (x, y) = architectures.classifier("small-cnn", (8, 8, 3), 2), pictures(16, (8, 8), 2)
    options = type("Options", (), {"dataset": "cifar10", "network": "small-cnn"})
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    network.compile(from_scratch.paper_optimizer(options, 10), loss)
    losses = network.fit(x, y, epochs=9, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    assert float(network.optimizer.learning_rate) == pytest.approx(0.1 * 0.2**3)


@pytest.fixture(scope="module")
def tiny_resnet(tmp_path_factory):
    keras.utils.set_random_seed(0)
    folder = tmp_path_factory.mktemp("resnet")
    backbone = keras_hub.models.ResNetBackbone(
        [64], [3], [64, 16, 16, 32], [1] * 4, [1, 2, 2, 2], "basic_block"
    )
    backbone.save_to_preset(folder)
    return folder


@pytest.mark.slow
def test_transfer_on_a_folder_of_images(tiny_resnet, tmp_path):
    for number, (image, label) in enumerate(zip(*pictures(60, (40, 50), 2), strict=True)):
        tf.io.write_file(f"{tmp_path}/photos/class {label}/{number}.png", tf.io.encode_png(image))
    options = {"data": tmp_path / "photos", "backbone": tiny_resnet, "size": 32, "epochs": 1}
    assert transfer.main(arguments(tmp_path / "out", **options)).n == 27
    (tmp_path / "photos" / "class 0" / "broken.jpg").write_text("no image")
    with pytest.raises(ValueError, match="other data files"):
        transfer.main(arguments(tmp_path / "out", **options))
    with pytest.raises(ValueError, match=r"broken\.jpg is no image"):
        transfer.main(arguments(tmp_path / "other", **options))


@pytest.mark.slow
def test_segmentation_on_cityscapes(tfds_dir, tiny_resnet, tmp_path):
    options = {"encoder": tiny_resnet, "height": 32, "width": 1, "prior_epochs": 1}
    certificate = segmentation.main(arguments(tmp_path, tfds_dir=tfds_dir, **options))
    dice = json.loads((tmp_path / "dice_certificate.json").read_text())
    assert certificate.n == dice["n"] == 9
    assert certificate.delta + dice["delta"] == 0.05
    assert "The label 255 is ignored" in certificate.loss_definition


@pytest.fixture(scope="module")
def distilgpt2():
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "config.json")
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip("the model hub cannot be reached")
    return "hf://distilbert/distilgpt2"


@pytest.mark.slow
def test_real_gpt2_weights_train_save_load_and_certify(distilgpt2, tfds_dir, tmp_path):
    options = {"model": distilgpt2, "prior_fraction": 0, "epochs": 1, "batch_size": 20, "passes": 1}
    certificate = gpt2_lora.main(arguments(tmp_path, tfds_dir=tfds_dir, **options))
    assert certificate.kl > 0
    assert (tmp_path / "adapters.npz").stat().st_size < 2e6

    tokenizer = keras_hub.models.GPT2Tokenizer.from_preset(distilgpt2)
    backbone = keras_hub.models.GPT2Backbone.from_preset(distilgpt2, dropout=0)
    task, texts = text_data.GLUE["sst2"], text_data.load_glue("sst2", "train", None, tfds_dir)
    words = text_data.label_tokens(task.words, tokenizer)
    network, tokens = (
        gpt2_lora.verbalized(backbone, words),
        text_data.prompts(texts.cells, task, tokenizer, 96),
    )
    model = kpb.load_adapters(network, tmp_path / "adapters.npz")
    assert model.stochastic_size() == 6 * 2 * 4 * (768 + 768)
    assert model.network.settings["merges_draws"]
    again = certify(model, text_data.batches(tokens, texts.labels, 8), passes=1)
    assert (again.kl, again.digests["model"]) == (certificate.kl, certificate.digests["model"])

    # The verbalizer on a padded row gives the language model's own next-token logits.
    row = tokens[:1, : np.sum(tokens[0] >= 0)]
    hidden = backbone({"token_ids": row, "padding_mask": np.ones_like(row)})
    expected = np.asarray(backbone.token_embedding(hidden, reverse=True))[0, -1, words]
    padded = {
        "token_ids": np.maximum(tokens[:1, :12], 0),
        "padding_mask": 1 * (tokens[:1, :12] >= 0),
    }
    np.testing.assert_allclose(network(padded)[0], expected, rtol=1e-4)


@pytest.fixture
def tiny_gpt2(tfds_dir, tmp_path, monkeypatch):
    """A preset on disk, and the prepared GLUE where the short examples look for it."""
    monkeypatch.setattr(tfds, "load", functools.partial(tfds.load, data_dir=tfds_dir))
    hub_tasks.gpt2().save_to_preset(tmp_path / "preset")
    return str(tmp_path / "preset")


@pytest.mark.slow
def test_the_short_classifier_ships_what_it_certified(tiny_gpt2, tmp_path):
    certificate = gpt2_classifier.main(tiny_gpt2, tmp_path)
    shipped = keras.saving.load_model(tmp_path / "classifier.keras")
    rows = list(tfds.as_numpy(tfds.load("glue/sst2", split="train")))
    texts = [gpt2_classifier.prompt(row["sentence"].decode()) for row in rows]
    assert kpb.verify(certificate, shipped, texts, [row["label"] for row in rows])
    assert list((tmp_path / "logs").rglob("events.*"))


@pytest.mark.slow
def test_the_short_language_model_certifies_one_draw_twice(tiny_gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(gpt2_language_model, "DOCUMENTS", 40)
    of_log_loss, of_errors = gpt2_language_model.main(tiny_gpt2, tmp_path)
    assert of_log_loss.digests["network"] == of_errors.digests["network"]
    assert of_log_loss.delta + of_errors.delta == 0.05
    assert kpb.verify(of_errors, keras.saving.load_model(tmp_path / "gpt2.keras"))


@pytest.mark.parametrize("example", [gpt2_classifier, gpt2_language_model])
def test_the_short_examples_can_be_copied_alone(example):
    source = inspect.getsource(example)
    assert len(source.splitlines()) < 100
    assert "helpers" not in source


@pytest.mark.slow
def test_a_split_run_shares_delta_between_its_two_bounds(tiny_gpt2, tfds_dir, tmp_path):
    options = {"model": tiny_gpt2, "task": "mrpc", "length": 60, "prior_epochs": 1, "tries": 2}
    out, options = tmp_path / "run", {**options, "duplicates": "copies"}
    certificate = gpt2_lora.main([*arguments(out, tfds_dir=tfds_dir, **options), "--passes", "1"])
    held_out = kpb.Certificate.load(out / "holdout.json")
    assert certificate.delta + held_out.delta == pytest.approx(0.05)
    assert held_out.delta_spent["other_attempts"] == pytest.approx(held_out.delta / 2)


def test_long_texts_are_cut_and_the_question_is_kept():
    task = text_data.Task("ab", ["", "|", "?"], [])
    tokens = text_data.prompts(
        np.array([["x" * 20, "y"], ["x", "y"]]),
        task,
        lambda texts: [list(t.encode()) for t in texts],
        10,
    )
    assert [bytes(row[row >= 0].tolist()) for row in tokens] == [b" xxxxx| y?", b" x| y?"]


USERS_FILES = {
    "plain.csv": 'text,label\n"good, ""very"" good",Yes\ncafé,no\n'.encode(),
    "excel.csv": ' Text ,id,LABEL\r\n"good, ""very"" good",1,YES\r\n,,\r\ncafé,2, no\r\n'.encode(
        "utf-8-sig"
    ),
    "joined.csv": 'text,label\n"good, ""very"" good",Yes\n\ntext,label\ncafé,no'.encode(),
    "plain.tsv.gz": gzip.compress('label\ttext\nYes\tgood, "very" good\nno\tcafé'.encode()),
    "QUOTED.TSV": '"text"\t"label"\n"good, ""very"" good"\tYes\ncafé\tno\n'.encode(),
}


@pytest.mark.parametrize("name", USERS_FILES)
def test_a_users_file(name, tmp_path):
    (tmp_path / name).write_bytes(USERS_FILES[name])
    texts, classes = text_data.read_texts(tmp_path / name, ["text"], "label")
    assert texts.cells[:, 0].tolist() == ['good, "very" good', "café"]
    assert (texts.labels.tolist(), classes) == ([1, 0], ["no", "yes"])


def test_glue_keeps_stray_quotes_and_text_that_looks_like_a_value(tmp_path):
    sentences = ['" opens', "null", 'closes "', '" both " and more', "007"]
    (tmp_path / "train.tsv").write_text("sentence\tlabel\n" + "\t1\n".join([*sentences, ""]))
    assert text_data.load_glue("sst2", "train", tmp_path, None).cells[:, 0].tolist() == sentences


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\ncafé,0\n".encode("cp1252"), "not UTF-8"),
        ("a.tsv", "text\tlabel\na\t0\n".encode("utf-16"), "not UTF-8"),
        ("a.csv.gz", gzip.compress(b"text,label\na,0\n", mtime=0)[:-9], "cut short"),
        ("a.csv.gz", b"text,label\na,0\n", "not gzip"),
        ("a.txt", b"text\tlabel\na\t0\n", r"by tabs in a \.tsv file"),
        ("a.tsv", b'text\tlabel\n"a\nb"\t0\n', "line 2: 1 of 2 cells.*line breaks need CSV"),
    ],
)
def test_a_file_in_another_form(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        text_data.read_texts(tmp_path / name, ["text"], "label")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,0\nb,1\n", "no column 'text'"),
        ("Export\ntext,label\na,0\n", r"line 1 reads as \['Export'\]"),
        ("\ntext,label\na,0\n", "Begin the file with a header"),
        ("text;label\na, b;0\n", "separate cells by commas"),
        ('text;label\n"a, b";0\n', "another separator"),
        ("text,label,Label\na,0,1\n", "two columns named 'label'"),
        ("text,label\n", "no rows"),
        ("text,label\n,0\n,1\n", "nothing in its column 'text'"),
        ("text,label\na,0\nb, c,1\n", "2 fields in line 3, saw 3"),
        ("text,label\n1,a,0\n2,b,1\n", "2 fields in line 2, saw 3"),
        ("label,text\n0,a\n1\n", "line 3: 1 of 2 cells"),
        ('text,label\n"a\nb",0\n\nc,\n', "line 5: the label ''"),
        ('text,label\n"a,0\nb,1\n', "stray quote"),
        ('text,label\na,0\nb,1\nc,0\n"d" e,1\nf,1\n', "stray quote"),
        ("text,label\na,0\nb,0.0\n", "1 different labels"),
        ("text,label\na,yes\nb,no\nc,N/A\nd,n/a\n", "line 4: the label 'n/a'"),
        ("text,label\na,0\nb,1\nc,1\nTotal,2\n", "line 5: this looks like a total"),
        ("text,label\na,0\nb,1\nGrand total: 2 rows,1\n", "line 4: this looks like a total"),
        ("text,label\n" + "a,0\nb,1\n" * 9 + ",9\n", "line 20: no other row has the label '9'"),
    ],
)
def test_a_bad_file(content, message, tmp_path):
    (tmp_path / "file").write_text(content)
    with pytest.raises(ValueError, match=message):
        text_data.read_texts(tmp_path / "file", ["text"], "label")
