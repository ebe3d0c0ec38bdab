"""The commands `threshold`, `sets` and `plan`, and the record of tries."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import keras_pacbayes as kpb
from keras_pacbayes.cli.commands import main
from keras_pacbayes.cli.tries import TestSet as Met

RANDOM = np.random.default_rng(0)
SCORES = RANDOM.beta(0.2, 0.2, 2000)
TABLE = pd.DataFrame(
    {
        "id": [f"case-{number}" for number in range(2000)],
        "label": (RANDOM.random(2000) < SCORES).astype(int),
        "prediction": SCORES,
        "site": RANDOM.choice(["north", "=cmd()"], 2000),
    }
)


def run(line):
    return main(line.split())


def release(name, power=1.0, table=TABLE):
    table.assign(prediction=table["prediction"] ** power).to_csv(name, index=False)
    return name


def test_a_threshold_is_saved_verified_and_reported(capsys):
    assert run(f"threshold {release('a.csv')} --require precision@site>=0.9") == 0
    assert "within each site" in capsys.readouterr().out
    assert run("verify rule.json a.csv") == run("report rule.json a.csv") == 0
    assert "thresholds are as recorded" in Path("rule.html").read_text()
    assert run("threshold a.csv --require sensitivity>=0.9999") == 1
    assert "--attempts 2" in capsys.readouterr().err
    assert run("threshold a.csv --require sensitivity>=0.9") == 2
    assert run("certify a.csv --threshold 0.7") == 2  # It may have come from the rule.


def test_sets_and_intervals(capsys):
    assert run(f"sets {release('a.csv')} --per-class --coverage 0.8") == 0
    TABLE.assign(label=SCORES + RANDOM.normal(size=2000), id=TABLE["id"] + "b").to_csv(
        "b.csv", index=False
    )
    assert run("sets b.csv -o intervals.json") == run("verify intervals.json b.csv") == 0
    assert re.search(r"lies within 1\.\d+ of the model's prediction", capsys.readouterr().out)


def filled(count=None):
    sheet = pd.read_csv("plan.csv")
    sheet["label"] = TABLE["label"][sheet["pool_row"] - 1].to_numpy(float)
    sheet.loc[len(sheet) if count is None else count :, "label"] = np.nan
    return sheet


def test_a_plan_reads_its_table_as_a_spreadsheet_saves_it(capsys):
    TABLE.drop(columns="label").to_csv("pool.csv", index=False)
    assert run("plan pool.csv --budget 200") == 0
    assert run("plan pool.csv --budget 200") == run("certify plan.json plan.csv") == 2
    sheet = filled()
    assert [*sheet.columns] == ["pool_row", "label", "id", "site"]
    assert {*sheet["site"]} == {"north", "'=cmd()"}
    expected = kpb.LabelPlan.load("plan.json").certify(sheet["label"]).bound

    sheet.sort_values("site").to_csv(
        "done.csv", index=False, sep=";", decimal=",", encoding="utf-16"
    )
    sheet.to_excel("done.xlsx", index=False)
    for name in ("done.csv", "done.xlsx"):
        assert run(f"certify plan.json {name} --max-risk 0.3") == 0
        assert kpb.Certificate.load("certificate.json").bound == expected
    assert run("report certificate.json pool.csv") == 0

    sheet[5:].to_csv("fewer.csv", index=False)
    capsys.readouterr()
    assert run("certify plan.json fewer.csv") == 0
    assert "5 of the 200 labels were skipped" in capsys.readouterr().out
    assert run("certify plan.json done.csv --delta 0.5") == 2
    sheet.assign(label=["1"] * 199 + ["yes"]).to_csv("slip.csv", index=False)
    assert run("certify plan.json slip.csv") == 2
    assert "row 201 of slip.csv is 'yes'" in capsys.readouterr().err
    sheet.assign(pool_row=range(1, 201)).to_csv("renumbered.csv", index=False)
    assert run("certify plan.json renumbered.csv") == 2


def test_a_plan_in_rounds_with_a_judge(capsys):
    TABLE.assign(judge=(SCORES > 0.5) != TABLE["label"], label="").to_csv("pool.csv", index=False)
    assert run("plan pool.csv --budget 400 --guess judge --target 0.2") == 0
    assert "judge" not in filled()
    for count, status in ((10, 1), (300, 0)):
        filled(count).to_csv("plan.csv", index=False)
        assert run("certify plan.json plan.csv") == status
    assert "Go on: 390 rows" in capsys.readouterr().err


def test_another_model_on_the_same_rows_is_paid_for(capsys):
    assert run(f"certify {release('a.csv')}") == run("certify a.csv --metrics f1 --delta 0.01") == 0
    shuffled_and_cut = TABLE.sample(frac=0.8, random_state=0)
    assert run(f"certify {release('b.csv', 2, shuffled_and_cut)}") == 2
    assert "records 'a.csv' before it" in capsys.readouterr().err
    assert run("certify b.csv --attempts 2") == run("certify a.csv") == 0
    assert run("certify b.csv") == run(f"certify {release('c.csv', 3)} --attempts 2") == 2
    new_rows = TABLE.assign(id=TABLE["id"] + "b")
    assert run(f"certify {release('d.csv', 3, new_rows)}") == 0
    assert "case-" not in Path("keras-pacbayes-tries.json").read_text()


@pytest.mark.parametrize(("first", "delta"), [(1, 0.075), (2, 0.05)])
def test_the_confidence_counts_what_earlier_tries_spent(first, delta):
    assert run(f"certify {release('a.csv')} --attempts {first}") == 0
    assert run(f"certify {release('b.csv', 2)} --attempts 2") == run("verify certificate.json") == 0
    assert kpb.Certificate.load("certificate.json").delta == delta


def test_rows_without_ids_are_known_by_their_labels():
    plain = TABLE[["label", "prediction"]]
    assert run(f"certify {release('a.csv', 1, plain)}") == 0
    assert (
        run(f"certify {release('b.csv', 2, plain[::-1])}")
        == run(f"certify {release('c.csv', 2)}")
        == 2
    )
    assert run("certify b.csv --tries other.json") == 0


def test_inputs_that_repeat_by_chance_are_not_taken_for_the_same_rows():
    first, second = (
        RANDOM.zipf(1.5, 3000).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) for _ in range(2)
    )
    met = Met.of("a", ["0"], "x", first)
    assert met.overlaps(Met.of("b", ["0"], "x", first[::-1]))
    assert not met.overlaps(Met.of("b", ["1"], "x", second))


def test_a_sealed_gate_shows_only_its_verdict(capsys):
    gate = "--sealed 3,2 --require error<=0.2 --require recall>=0.8"
    assert run(f"certify {release('bad.csv', 30)} {gate} -o bad.json") == 1
    assert "error<=0.2 and recall>=0.8" in capsys.readouterr().err
    for _ in range(3):
        assert run(f"certify {release('a.csv')} {gate}") == 0
    assert run("verify certificate.json a.csv") == run("report certificate.json") == 0
    shown = capsys.readouterr().out + Path("certificate.html").read_text().partition("</style>")[2]
    assert {*re.findall(r"[\d.]+%", shown)} == {"95%", "20.0%", "80.0%"}
    assert "in at most 3 tries with 2 passes" in shown
    stored = json.loads(Path("certificate.json").read_text())
    assert stored["delta_spent"]["metrics"] == pytest.approx(0.05 / 6)
    assert stored["terms"] == {"try": 2, "tries": 3, "passes": 2}
    assert not {"answers", "tallies", "bound"} & stored.keys()

    TABLE[1:].drop(columns="id").to_csv("less.csv", index=False)
    assert run(f"certify less.csv {gate}") == 2
    for leak in (
        "certify a.csv",
        "certify less.csv",
        "sets a.csv",
        "certify a.csv --sealed 9,2 --max-risk 0.2",
    ):
        assert run(leak) == 2
        assert "--sealed 3,2" in capsys.readouterr().err
    assert run("certify a.csv --sealed 3,2 --max-risk 0.01") == 1  # Another question is a try.
    assert run(f"certify {release('b.csv', 1.1)} {gate}") == 2
    assert "used up" in capsys.readouterr().err


def test_rows_whose_figures_were_shown_cannot_be_sealed():
    assert run(f"certify {release('a.csv')}") == 0
    assert run("certify a.csv --sealed 9,2 --max-risk 0.2") == 2
