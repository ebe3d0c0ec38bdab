"""The default for repeated inputs holds whether they are copies or chance."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

import keras_pacbayes as kpb
from keras_pacbayes.data.rows import Rows

DELTA = 0.2


def upper(wrong, delta=0.05):
    return stats.beta.isf(delta, np.sum(wrong) + 1, len(wrong) - np.sum(wrong))


def parity(rows):
    return rows[:, 0].astype(int) % 2


def with_a_blank_form(generator, rows=600):
    """A fifth of the rows are one input, on which `parity` guesses. Its true error is 0.116."""
    codes = np.where(generator.random(rows) < 0.2, 0, generator.integers(1, 10**7, rows))
    wrong = generator.random(rows) < np.where(codes == 0, 0.5, 0.02)
    return codes[:, None] + 0.0, (codes % 2) ^ wrong


def with_copies(generator, originals=400):
    """Without having seen a row, `parity` errs on it with a chance of 0.3."""
    codes = generator.choice(10**7, originals, replace=False)
    labels = (codes % 2) ^ (generator.random(originals) < 0.3)
    copies = generator.integers(1, 4, originals)
    return np.repeat(codes, copies)[:, None] + 0.0, np.repeat(labels, copies)


def memoriser(x, y):
    known = dict(zip(x[:, 0], y, strict=True))
    return lambda rows: np.array([known.get(code, int(code) % 2) for code in rows[:, 0]])


def larger_of_the_two(model, first, second):
    wrong = model(second[0]) != second[1]
    codes, once = np.unique(second[0][:, 0], return_index=True)
    return max(upper(wrong), upper(wrong[once[~np.isin(codes, first[0])]]))


@pytest.mark.parametrize("world", [with_a_blank_form, with_copies])
def test_the_bound_is_the_larger_of_two_and_verifies_without_the_training_rows(world, tmp_path):
    first, second = kpb.split(*world(np.random.default_rng(0)), 0.5)
    model = memoriser(*first) if world is with_copies else parity
    expected = larger_of_the_two(model, first, second)
    found = kpb.holdout_bound(model, *second, trained_on=first)
    table = kpb.certify_metrics(model, *second, trained_on=first)
    assert (found.bound, table["error"].bound) == pytest.approx((expected, expected))
    assert (found.method, found.provisos) == (
        "clopper-pearson",
        ["no kind of row was copied more often than others"],
    )
    for result in (found, table):
        result.save(tmp_path / "result.json")
        assert kpb.verify(type(result).load(tmp_path / "result.json"), model, *second)
        (tmp_path / "result.json").unlink()
    if world is with_copies:
        assert not kpb.verify(dataclasses.replace(found, seen_inputs=""), model, *second)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "true_error", "wrong_reading"), [(with_a_blank_form, 0.116, 0), (with_copies, 0.3, 1)]
)
def test_coverage(world, true_error, wrong_reading, monkeypatch):
    def failure_rate(trials):
        generator, failures = np.random.default_rng(0), 0
        for seed in range(trials):
            first, second = kpb.split(*world(generator), 0.5, seed)
            model = memoriser(*first) if world is with_copies else parity
            found = kpb.holdout_bound(model, *second, trained_on=first, delta=DELTA)
            failures += found.bound < true_error
        return failures / trials

    assert failure_rate(150) <= DELTA + 2 * np.sqrt(DELTA * (1 - DELTA) / 150)
    both = Rows.readings.func
    monkeypatch.setattr(Rows, "readings", property(lambda rows: [both(rows)[wrong_reading]]))
    assert failure_rate(10) > 0.8


def test_copies_that_may_be_in_training_need_the_training_rows():
    x, y = with_copies(np.random.default_rng(0))
    first, second = kpb.split(x, y, 0.5)
    with pytest.raises(kpb.CertificationError, match="may have trained on copies"):
        kpb.holdout_bound(memoriser(*first), *second)
    first, second = kpb.split(x, y, 0.5, duplicates="copies")
    found = kpb.holdout_bound(memoriser(*first), *second, duplicates="copies")
    assert (found.n, found.bound > 0.3) == (200, True)
    assert "are copies, not chance repeats" in str(found).splitlines()[0]


def test_repeats_that_cannot_be_split_copies_need_no_declaration():
    generator = np.random.default_rng(0)
    assert kpb.holdout_bound(parity, *with_a_blank_form(generator)).n == 600
    codes = generator.integers(300, size=(900, 1))
    noisy = parity(codes) ^ (generator.random(900) < 0.1)
    assert kpb.holdout_bound(parity, codes, noisy).bound > 0.1
    joined = np.tile(np.arange(100), 10)[:, None]
    assert kpb.holdout_bound(parity, joined, parity(joined)).n == 100


def test_texts_that_were_labelled_several_times_may_be_copies():
    generator = np.random.default_rng(0)
    texts = np.repeat([f"text {i}" for i in range(300)], 3)
    _, second = kpb.split(texts, generator.integers(2, size=900))
    with pytest.raises(kpb.CertificationError, match="may have trained on copies"):
        kpb.holdout_bound(lambda rows: np.char.str_len(rows) % 2, *second)
