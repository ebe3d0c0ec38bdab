"""One spelling of classes, slice values and group ids."""

import hashlib

import numpy as np
import pandas as pd
import pytest

import keras_pacbayes as kpb
from keras_pacbayes.data import classes, fingerprints


@pytest.mark.parametrize(
    "alike",
    [
        [1, 1.0, "1", " 1.0", "001", "+1", True, "TRUE", np.True_, b"1"],
        [0, -0.0, "-0", "000", "false"],
        ["New York", "new  york ", "NEW YORK"],
        ["P007", "p7"],
        ["café", "cafe\u0301"],
        [2**60 + 1, str(2**60 + 1)],
    ],
)
def test_spellings_of_one_value(alike):
    assert len({classes.canonical(value) for value in alike}) == 1


def test_values_that_stay_apart():
    values = ["1.1", "1.10", "1.01", "10", "100", "1", "-1", "a10", "a1", 2**60, 2**60 + 1]
    assert len({classes.canonical(value) for value in values}) == len(values)


def test_missing_values():
    assert all(map(classes.is_missing, ["", " ", None, np.nan, pd.NA, pd.NaT, "#N/A", "NULL"]))
    assert not any(map(classes.is_missing, [0, False, "-1", "no", "nano"]))


def test_the_fingerprint_of_an_id_is_that_of_its_own_spelling():
    ids = ["000007", "P1", 12]
    digests = [hashlib.sha256(str(each).encode()).digest()[:8] for each in ids]
    assert fingerprints.of_groups(ids).astype("<u8").tobytes() == b"".join(digests)


def rule(rows):
    return rows[:, 0] > 0


def test_a_group_is_one_however_it_is_spelt():
    x = np.random.default_rng(0).normal(size=(400, 2))
    mixed = [f"{'pP'[row % 2]}{row // 2}" for row in range(200)]
    assert kpb.holdout_bound(rule, x[:200], rule(x[:200]), groups=mixed).n == 100

    padded, plain = [f"{row // 2:06d}" for row in range(200)], np.arange(200) // 2
    for before, now in [(padded, plain), (plain, padded)]:
        seen = (x[:200], rule(x[:200]), before)
        with pytest.raises(kpb.CertificationError, match="100 of the ids"):
            kpb.holdout_bound(rule, x[200:], rule(x[200:]), groups=now, trained_on=seen)
    with pytest.raises(ValueError, match="missing id"):
        kpb.holdout_bound(rule, x[:200], rule(x[:200]), groups=["#N/A", *mixed[1:]])


def test_a_slice_value_is_one_however_it_is_spelt():
    x = np.random.default_rng(0).normal(size=(400, 2))
    site = ["north", "north", "North ", "NA"] * 100
    found = kpb.certify_metrics(rule, x, rule(x), slices={"site": site}, held_out=True)
    assert {each.value: each.n for each in found.answers} == {"": 400, "north": 300, "NA": 100}
