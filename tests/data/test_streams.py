"""No random choice that a proof relies on may coincide with the user's own."""

import random

import keras
import numpy as np
import pytest
import stored
from scipy import stats
from support import ROOT, linear, mlp

import keras_pacbayes as kpb
from keras_pacbayes.data.label_counts import effective_counts, largest_shift

ROWS = 2000


def python_shuffle(seed):
    return np.array(random.Random(seed).sample(range(ROWS), ROWS))


SHUFFLES = {
    "default_rng": lambda seed: np.random.default_rng(seed).permutation(ROWS),
    "its inverse": lambda seed: np.argsort(np.random.default_rng(seed).permutation(ROWS)),
    "sorted uniforms": lambda seed: np.argsort(np.random.default_rng(seed).random(ROWS)),
    "a spawned generator": lambda seed: np.random.default_rng(seed).spawn(1)[0].permutation(ROWS),
    "RandomState": lambda seed: np.random.RandomState(seed).permutation(ROWS),
    "random": python_shuffle,
    "none": lambda seed: np.arange(ROWS),
}


def is_random_half(numbers):
    """Of 0 to ROWS, judged by how many of the first half it holds."""
    return (
        1e-4 < stats.hypergeom.cdf(np.sum(numbers < ROWS // 2), ROWS, *[ROWS // 2] * 2) < 1 - 1e-4
    )


@pytest.mark.parametrize("seed", [0, 1, 42])
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_split_undoes_no_shuffle(shuffle, seed):
    order = SHUFFLES[shuffle](seed)
    assert is_random_half(kpb.split(order[:, None], order, 0.5, seed)[0][1])


def test_version_1_is_the_split_of_the_first_release():
    order = SHUFFLES["default_rng"](7)
    first, _ = kpb.split(order[:, None], order, 0.5, 7, version=1)
    assert sorted(first[1]) == list(range(ROWS // 2))
    with pytest.raises(ValueError, match="`version` must be 1 or 2"):
        kpb.split(order[:, None], order, version=3)


def test_version_2_is_a_stored_format():
    assert kpb.split(np.arange(10)[:, None], np.arange(10), 0.5, 0)[0][1].tolist() == [
        0,
        2,
        4,
        5,
        8,
    ]


@pytest.mark.slow
def test_a_sorted_table_that_was_shuffled_with_the_default_seed_gets_a_true_bound():
    y = (np.arange(ROWS) < ROWS // 10).astype(int)[SHUFFLES["default_rng"](0)]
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
    y = (np.arange(ROWS) < ROWS // 10).astype(int)[SHUFFLES["default_rng"](0)]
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


@pytest.mark.parametrize("group_size", [1, 25])
def test_random_splits_show_no_shift_in_the_labels(group_size):
    generator = np.random.default_rng(0)
    for _ in range(300):
        shares = generator.dirichlet(np.full(generator.choice([2, 10, 300]), 0.5))
        samples = []
        for groups in generator.choice([8, 100, 1000], 2):
            labels = generator.choice(len(shares), groups, p=shares)
            units = np.repeat(np.arange(groups), generator.integers(1, group_size + 1, groups))
            samples.append(effective_counts(labels[units], units))
        assert largest_shift(*samples) is None
