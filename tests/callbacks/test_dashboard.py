import dataclasses
import html
import re
from collections import Counter

import keras
import numpy as np
import pytest
from event_reading import read_descriptions, read_events
from keras import layers
from support import certify, compiled, linear, mlp, untrained
from support_numpy import blobs
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar import layout_pb2

import keras_pacbayes as kpb
from keras_pacbayes.callbacks import BoundMonitor, CertifyOnEnd
from keras_pacbayes.callbacks.dashboard import EventFiles

X, Y = blobs()
HEADLINE = "0_headline/estimates"
CERTIFICATE = "certificate/gibbs/zero_one/kl"


def two_layers(name="hidden"):
    return compiled(untrained(mlp(layers.Dense(8, name=name))), len(X))


def read_charts(folder):
    """The scalar tags that each chart shows, by its title."""
    (by_step,) = read_events(folder / "bound", "custom_scalars").values()
    runs = [folder / "bound", *(path for path in (folder / "bound").iterdir() if path.is_dir())]
    tags = [tag for run in runs for tag in read_events(run)]
    return {
        chart.title: sorted(t for t in tags if any(re.match(p, t) for p in chart.multiline.tag))
        for category in layout_pb2.Layout.FromString(by_step[0]).category
        for chart in category.chart
    }


def shown(text):
    """What a browser shows, which must be one block of plain text."""
    page = re.fullmatch(r"<pre><code>([^<]*)</code></pre>", markdown_to_safe_html(text))
    return html.unescape(page[1])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    keras.utils.set_random_seed(0)
    folder, model = tmp_path_factory.mktemp("logs"), two_layers()
    callbacks = [
        keras.callbacks.TensorBoard(folder, histogram_freq=1, write_graph=False),
        BoundMonitor(folder, update_freq=2),
    ]
    history = model.fit(X, Y, 50, 3, 0, callbacks, validation_data=blobs(100, seed=1)).history
    return folder, model, history


def test_the_layout(trained):
    charts = read_charts(trained[0])
    assert list(charts.values())[:5] == [
        [HEADLINE] * 4,
        ["kl_by_layer/head", "kl_by_layer/hidden"],
        ["parameters/lambda"],
        ["parameters/xi"],
        ["prior_scale_by_layer/head", "prior_scale_by_layer/hidden"],
    ]
    assert all(charts.values())


def test_the_headline_has_a_run_for_each_curve_and_sorts_first(trained):
    folder, _, history = trained
    for run, name in {
        "bound_estimate": "certificate_estimate",
        "equation3_on_surrogate": "equation3_estimate",
        "training_error": "error",
        "validation_error": "val_error",
    }.items():
        curve = read_events(folder / "bound" / run)[HEADLINE]
        assert curve == pytest.approx(dict(enumerate(history[name], 1)))
    others = [tag for run in ("bound", "train") for tag in read_descriptions(folder / run)]
    assert min(others) > HEADLINE


def test_values_on_the_surrogate_say_so_and_no_estimate_is_called_a_certificate(trained):
    folder = trained[0]
    described = read_descriptions(folder / "bound")
    described |= read_descriptions(folder / "bound/bound_estimate")
    del described["custom_scalars__config__"]
    on_surrogate = re.compile("equation3|algorithm1|surrogate|importance|headline")
    for tag, text in described.items():
        assert text
        assert "certificate" not in text
        assert ("surrogate" in text) == bool(on_surrogate.search(tag)), tag
    for title, tags in read_charts(folder).items():
        assert "certificate" not in title.lower()
        assert ("surrogate" in title.lower()) == any(map(on_surrogate.search, tags)), title


@pytest.mark.backend
def test_each_layer_has_its_histograms_and_prior_scale(trained):
    folder, model, _ = trained
    scalars, histograms = (read_events(folder / "bound", k) for k in ("scalars", "histograms"))
    for each in model.distributions:
        name = each.layer_path
        assert scalars[f"prior_scale_by_layer/{name}"][3] == pytest.approx(each.prior_scale)
        for kind, values in zip(("shift", "scale"), each.standardised(), strict=True):
            by_epoch = histograms[f"posterior_{kind}_by_layer/{name}"]
            assert list(by_epoch) == [1, 2, 3]
            left, right, counts = by_epoch[3].T
            assert (left[0], right[-1]) == pytest.approx((values.min(), values.max()))
            assert counts.sum() == each.size


def test_no_two_weights_share_a_tag_in_the_histograms_of_keras(trained):
    folder, model, _ = trained
    weights = [weight for layer in model.layers for weight in layer.weights]
    assert [path for path, count in Counter(w.path for w in weights).items() if count > 1] == []
    assert len(read_events(folder / "train", "histograms")) == len(weights)


def test_histograms_of_large_constant_and_diverged_layers(tmp_path):
    cases = {
        "large": np.tile([0.0, 1.0, 1.0, 1.0], 2**18),
        "constant": np.ones(5),
        "diverged": np.array([np.nan, np.inf, 2.0]),
        "lost": np.full(3, np.nan),
    }
    files = EventFiles(tmp_path, "run")
    for tag, values in cases.items():
        files.write_histogram(tag, values, 1)
    files.close()
    found = {tag: steps[1] for tag, steps in read_events(tmp_path / "run", "histograms").items()}
    assert [found[tag][:, 2].sum() for tag in cases] == [2**20, 5, 1, 0]
    assert found["large"][0, 2] == pytest.approx(2**18, rel=0.03)
    assert all(np.isfinite(buckets).all() for buckets in found.values())


@pytest.mark.backend
def test_the_validation_error_is_that_of_drawn_weights_in_the_epochs_that_validate(tmp_path):
    model = compiled(untrained(), 150, metrics=["accuracy"])
    history = model.fit(
        X, Y, 50, 4, 0, [BoundMonitor(tmp_path)], validation_split=0.25, validation_freq=2
    ).history
    for prefix in ("", "val_"):
        wrong = 1 - np.array(history[f"{prefix}accuracy"])
        assert history[f"{prefix}error"] == pytest.approx(wrong, abs=1e-5)
    assert list(read_events(tmp_path / "bound")["risk/validation_error"]) == [2, 4]

    later = model.fit(X, Y, 50, 1, 0, [BoundMonitor(tmp_path / "later")]).history
    assert "val_error" not in later
    assert not (tmp_path / "later/bound/validation_error").exists()


def test_the_validation_error_is_in_the_units_of_the_loss():
    x, y = np.zeros((40, 1), "float32"), np.ones(40, "float32")
    model = compiled(linear([0.0], 0.1), 40, loss=kpb.losses.SquaredError(-5, 5))
    history = model.fit(x, y, 40, 1, 0, [BoundMonitor(None)], validation_data=(x, 3 * y)).history
    assert history["error"] + history["val_error"] == pytest.approx([1, 9], rel=1e-4)


def test_an_unbounded_loss_has_no_empty_charts(tmp_path):
    options = {"loss": kpb.losses.Unbounded("squared_error"), "cumulant": kpb.chernoff.L2(0.5)}
    model = compiled(linear([0.0] * 4, 0.1), len(X), objective="chernoff", **options)
    model.fit(X, X[:, 0], 200, 1, 0, [BoundMonitor(tmp_path)])
    assert [len(tags) for tags in read_charts(tmp_path).values()] == [2, 1, 1]
    assert "surrogate" in read_descriptions(tmp_path / "bound")["estimate/certificate"]


def test_the_certificate_reaches_the_monitors_of_the_same_fit_only(tmp_path):
    model = compiled(untrained(), len(X))
    at_end = CertifyOnEnd(X, Y, None, passes=2, verbose=False)
    first, second = BoundMonitor(tmp_path / "first"), BoundMonitor(tmp_path / "second")
    model.fit(X, Y, 200, 2, 0, [at_end, first])
    issued = {"first": (2, at_end.certificate)}
    model.fit(X, Y, 200, 1, 0, [second, BoundMonitor(None), at_end])
    issued["second"] = (1, at_end.certificate)
    for name, (epoch, certificate) in issued.items():
        texts = read_events(tmp_path / name / "bound", "text")[CERTIFICATE]
        assert list(texts) == [epoch]
        assert shown(texts[epoch]).split() == str(certificate).split()


def test_a_later_certificate_is_added_and_users_text_stays_text(tmp_path):
    name, markup = "a.__b__.c", "<em>*a*| [b](c) `"
    model, monitor = two_layers(name), BoundMonitor(tmp_path)
    model.fit(X, Y, 200, 1, 0, [monitor])
    cautions = ["```", "# <img src=a.png> &amp; **b**", "````\n\n[a](b)"]
    certificate = dataclasses.replace(certify(model, X, Y), cautions=cautions, quantity=markup)
    monitor.write_certificate(certificate)
    monitor.write_certificate(certify(model, X, Y, predictor="draw"))

    texts = read_events(tmp_path / "bound", "text")
    assert list(texts) == [CERTIFICATE, "certificate/draw/zero_one/single-draw"]
    assert shown(texts[CERTIFICATE][1]).split() == str(certificate).split()
    assert f"kl_by_layer/{name}" in read_charts(tmp_path)["KL by layer (nats)"]
    assert not any(name in text for text in read_descriptions(tmp_path / "bound").values())
    with pytest.raises(ValueError, match="`certificate` must be the result of `certify`"):
        monitor.write_certificate(kpb.estimate(model, X, Y))
