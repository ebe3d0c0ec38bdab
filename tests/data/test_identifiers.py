import numpy as np
import pandas as pd
import pytest

from keras_pacbayes.data.columns import refuse_repeating_ids

RANDOM = np.random.default_rng(0)
ROWS = np.arange(1000)
DRAWN = RANDOM.integers(100, size=1000)
AGES = RANDOM.integers(18, 90, 1000)

IDS = {
    **dict.fromkeys(
        ["patient_id", "PatientID", "userid", "Subject", "user", "ID", "id_paciente"], DRAWN
    ),
    "Patient No.": DRAWN % 6,
    "speaker": np.array(["ann", "Ann ", *map(str, ROWS[2:])]),
    "order_id": np.where(ROWS % 7, DRAWN, np.nan),
    "Hospital number": np.array([f"P{each:03d}" for each in DRAWN % 20]),
    "site_subject": DRAWN % 20,
    "video": DRAWN % 12,
    "Unnamed: 0": ROWS // 2,
    "who": ROWS // 10,
    "shuffled": RANDOM.permutation(ROWS // 10),
    "blocks": RANDOM.permutation(100)[np.sort(DRAWN)],
    "ref": np.array([f"P-{each:04d}" for each in DRAWN]),
    "Fallnummer": RANDOM.integers(10**6, 10**7, 100)[DRAWN],
    "bytes": np.array([f"s{each}" for each in DRAWN], "S")[:, None],
}
ORDINARY = {
    "patient_id": ROWS,
    "user_id": np.where(ROWS % 2, ROWS.astype(str), ""),
    "run_id": np.zeros(1000),
    "age": 20 + ROWS % 50,
    "patient_age": AGES,
    "age_group": AGES // 10,
    "Alter": np.sort(AGES),
    "pulse": RANDOM.normal(70, 12, 1000).round(),
    "weight": RANDOM.normal(70, 12, 1000).round(1),
    "salary": 1000 * (30 + DRAWN),
    "seen": pd.date_range("2024-01-01", periods=100).astype(str)[ROWS // 10],
    "stamp": pd.date_range("2024-01-01", periods=100)[ROWS // 10],
    "site": np.array([f"H{each}" for each in DRAWN % 30]),
    "class_id": DRAWN,
    "paid": ROWS % 2,
    "is_member": ROWS % 2,
    "blood_group": np.array([*"AB0"])[ROWS % 3],
    "num_visits": DRAWN,
    "device": np.array(["ios", "android"])[ROWS % 2],
    "latency_ms": 1 + ROWS % 159,
    "sex": np.array(["f", "m"])[ROWS % 2],
    "comment": np.array([f"seen in room {each}" for each in DRAWN]),
    "embedding": np.zeros((1000, 3)),
    "scalar": np.array(3),
    "empty": np.full(1000, np.nan),
}


@pytest.mark.parametrize("name", IDS)
def test_a_repeating_id_is_refused(name):
    with pytest.raises(ValueError, match=f"{name}' looks like an id.*`groups=`"):
        refuse_repeating_ids({name: IDS[name]})


@pytest.mark.parametrize("name", ORDINARY)
def test_other_spare_columns_pass(name):
    refuse_repeating_ids({name: ORDINARY[name]})


def test_an_id_may_repeat_within_a_group_but_not_across_groups():
    refuse_repeating_ids({"visit_id": ROWS // 5}, groups=ROWS // 10)
    with pytest.raises(ValueError, match="200 rows have 100 values"):
        refuse_repeating_ids({"patient_id": ROWS // 10}, groups=ROWS // 5)
