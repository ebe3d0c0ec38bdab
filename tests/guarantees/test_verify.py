import dataclasses
from html.parser import HTMLParser

import keras
import numpy as np
import pytest
from matplotlib.figure import Figure
from support import certify, mlp, move_posterior, untrained, with_matching_bound
from support_numpy import GIBBS_PROOFS, blobs

import keras_pacbayes as kpb

X, Y = blobs()
KINDS = {
    **{method: {"method": method} for method in GIBBS_PROOFS},
    "draw": {"predictor": "draw", "attempts": 3},
    "vote": {"predictor": "vote"},
    "mean": {"predictor": "mean", "unlabelled": blobs(seed=1)[0], "held_out": True},
    "groups": {"groups": np.arange(200) ** 2 // 900},
}


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    network = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    network.set_weights([np.eye(4, 3), np.zeros(3)])
    converted = kpb.make_stochastic(
        network, prior_source="pretrained", prior_scale=0.05, distribution="laplace"
    )
    return move_posterior(converted)


@pytest.fixture(scope="module")
def issued(model):
    found = {"holdout": kpb.holdout_bound(model, X, Y)}  # Before the model records any groups.
    return found | {kind: certify(model, X, Y, **options) for kind, options in KINDS.items()}


def edited(certificate, **changes):
    terms = {k: changes.pop(k, value) for k, value in certificate.terms.items()}
    return dataclasses.replace(certificate, terms=terms, **changes)


@pytest.mark.parametrize("kind", [*KINDS, "holdout"])
def test_any_change_to_a_figure_is_noticed(issued, kind, tmp_path):
    issued[kind].save(tmp_path / "c.json")
    c = kpb.Certificate.load(tmp_path / "c.json")
    assert c.bound < 1
    assert kpb.verify(c)
    for changes in [
        {"bound": c.bound * 0.999},
        {"delta": 0.01},
        {"n": c.n - 1},
        {"empirical_risk": c.empirical_risk + 0.1},
        {"method": "algorithm1"},
        {"predictor": "draw" if c.predictor != "draw" else "mean"},
        *([{"kl": 0.0}, {"kl": None}, {"draws": 3}, {"log_priors": -1}] if c.kl else []),
    ]:
        assert "inconsistent" in kpb.verify(edited(c, **changes)).problems[0], changes
    assert not kpb.verify(dataclasses.replace(c, delta_spent={}))


def test_it_says_what_it_did_and_did_not_check(model, issued):
    alone, whole = kpb.verify(issued["kl"]), kpb.verify(issued["kl"], model, X[::-1], Y[::-1])
    assert "no model was given" in " ".join(alone.not_checked)
    assert "KL as recorded" in " ".join(whole.checked)
    assert "draws were not repeated" in " ".join(whole.not_checked)
    assert "Measured again" in str(kpb.verify(issued["draw"], model, X, Y))


def test_an_export_leaves_a_kl_unchecked_only_where_the_bound_has_one(model, issued):
    drawn = kpb.verify(issued["draw"], kpb.export(model, issued["draw"]))
    assert "log ratio" in " ".join(drawn.not_checked)
    fitted, held_out = kpb.fit_and_certify(mlp(), X, Y, "untrained", predictor="mean", epochs=1)
    found = kpb.verify(held_out, kpb.export(fitted, held_out))
    assert found
    assert "KL" not in " ".join(found.not_checked)


def test_other_models_and_data_are_noticed(model, issued):
    assert "another digest" in kpb.verify(issued["kl"], untrained()).problems[0]
    assert "needs the stochastic model" in kpb.verify(issued["kl"], model.network).problems[0]
    assert not kpb.verify(issued["draw"], model.network)
    assert "not those" in kpb.verify(issued["kl"], model, X, np.roll(Y, 1)).problems[0]
    assert not kpb.verify(issued["groups"], model, X, Y)
    assert kpb.verify(issued["groups"], model, X, Y, groups=KINDS["groups"]["groups"])


def test_a_consistent_forgery_needs_the_model_or_the_data(model, issued):

    for kind, changes in [("kl", {"kl": 0.0}), ("draw", {"empirical_risk": 0.0})]:
        forged = with_matching_bound(edited(issued[kind], **changes))
        assert kpb.verify(forged)
        assert "The certificate records" in kpb.verify(forged, model, X, Y).problems[0]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_report_is_whole_and_users_text_stays_text(issued, tmp_path):
    text = '"><script>alert(1)</script></title>{{ 7*7 }}'
    c = issued["kl"]
    c = edited(c, provisos=[text], assumptions=[*c.assumptions, text], versions={text: text})
    c = edited(c, prior=text, files={"data": {"name": text}})
    path = tmp_path / "report.html"
    kpb.write_report(c, path, title=text, notes=f"{text}\ud800", figures={text: Figure()})
    page = Page(path)
    assert page.text.count(text) == 10
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert [source[:22] for source in sources] == ["data:image/png;base64,"] * 2
    for part in (str(c).splitlines()[0], "KL (nats)", c.checks[0], c.digests["data"], "not signed"):
        assert part in page.text


def test_no_report_is_written_for_a_wrong_certificate(issued, tmp_path):
    with pytest.raises(kpb.CertificationError, match="inconsistent"):
        kpb.write_report(edited(issued["kl"], bound=0.001), tmp_path / "report.html")
    with pytest.raises(ValueError, match="another certificate"):
        kpb.write_report(issued["kl"], tmp_path / "r.html", verification=kpb.verify(issued["draw"]))
    assert not list(tmp_path.iterdir())


def test_the_same_weights_in_other_layers_are_noticed(tmp_path):
    right, wrong = (mlp(keras.layers.Rescaling(1.0, offset)) for offset in (0.0, -2.0))
    wrong.set_weights(right.get_weights())
    c = kpb.holdout_bound(right, X, Y)
    assert kpb.verify(c, right)
    assert "compute something else" in kpb.verify(c, wrong).problems[0]
    kpb.SelectiveClassifier(right).save(tmp_path / "rule.json")
    with pytest.raises(kpb.CertificationError, match="in other layers"):
        kpb.SelectiveClassifier.load(tmp_path / "rule.json", wrong)
