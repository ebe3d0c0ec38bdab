"""No random choice that a proof relies on may coincide with the user's own."""

import keras
import numpy as np
import pytest
import stored
from support import linear, mlp
from support_numpy import ROOT

import keras_pacbayes as kpb

ROWS = 2000


@pytest.mark.slow
def test_a_sorted_table_that_was_shuffled_with_the_default_seed_gets_a_true_bound():
    y = (np.arange(ROWS) < ROWS // 10).astype(int)[np.random.default_rng(0).permutation(ROWS)]
    x = np.random.default_rng(1).normal(size=(ROWS, 4))  # So no model errs on less than 10%.
    options = {"predictor": "draw", "epochs": 3, "verbose": False}
    model, certificate = kpb.fit_and_certify(mlp(classes=2), x, y, "untrained", **options)
    assert (certificate.bound > 0.1, certificate.cautions) == (True, [])
    assert kpb.verify(certificate, model, x, y)


def test_a_certificate_of_the_first_release_still_finds_its_rows():
    folder = ROOT / "tests/stored_splits/format_1"
    certificate = kpb.Certificate.load(folder / "certificate.json")
    model, x = keras.saving.load_model(folder / "model.keras"), stored.stream(0, 300)
    found = kpb.verify(certificate, model, x, x[:, 1] > 0)
    assert "Measured again, the loss is as recorded." in found.checked
    assert (found.problems, found.cautions) == ([], [])


def test_verify_cautions_against_a_split_that_undid_a_shuffle():
    y = (np.arange(ROWS) < ROWS // 10).astype(int)[np.random.default_rng(0).permutation(ROWS)]
    x, network = np.random.default_rng(1).normal(size=(ROWS, 4)), mlp(classes=2)
    certificate = kpb.holdout_bound(network, *kpb.split(x, y, 0.5, 0, version=1)[1])
    certificate.terms.update(prior_fraction=0.5, split_seed=0)
    found = kpb.verify(certificate, network, x, y)
    assert not found.problems
    assert "label frequencies differ far beyond chance" in found.cautions[0]


def test_adapters_do_not_start_at_the_users_rows():
    model = kpb.add_lora(mlp(features=500), 1, layers="head", prior_source="pretrained", seed=0)
    start = model.network.adapters[0].down.numpy().ravel()
    assert abs(np.corrcoef(start, np.random.default_rng(0).normal(size=500))[0, 1]) < 0.2


def test_a_classifiers_draws_are_not_the_users_rows():
    classifier = kpb.SelectiveClassifier(linear(np.zeros(500), 1.0), draws=1, seed=0)
    drawn = classifier.predict(np.eye(500)).probabilities[:, 1]
    for generator in (np.random.default_rng(0), np.random.default_rng(0).spawn(1)[0]):
        assert abs(np.corrcoef(drawn, generator.random(500))[0, 1]) < 0.2
