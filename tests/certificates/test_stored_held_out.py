"""Stored results from held-out rows open, and verify by the theorem that made them."""

import shutil

import pandas as pd
import pytest
from held_out_rows import GROUPS, STEPS, X, Y, baseline, model
from support_numpy import ROOT

import keras_pacbayes as kpb
from keras_pacbayes.certificates.results import load_result
from keras_pacbayes.cli.commands import main

RELEASED = ROOT / "tests/stored_held_out/format_2"
DECISIONS = ROOT / "tests/stored_decisions/format_1"


@pytest.mark.parametrize(
    ("name", "method", "rows", "options"),
    [
        ("squared", "holdout-kl", (model, X, X[:, 1]), {}),
        ("transfer", "transfer-squared", (), {}),
        ("groups", "bets", (model, X, Y), {"groups": GROUPS, "baseline": baseline}),
        ("baseline", "clopper-pearson", (model, X, Y), {"baseline": baseline}),
    ],
)
def test_the_bounds_that_gaffkes_replaced(name, method, rows, options):
    found = load_result(RELEASED / f"{name}.json")
    assert found.method == method
    assert kpb.verify(found, *rows, **options).problems == []
    assert str(found).startswith("With probability at least")


def test_rules_and_plans():
    rule = kpb.ThresholdRule.load(DECISIONS / "rule.json", model)
    assert rule.predict(X).tolist() == (X[:, 0] > rule.threshold).tolist()
    assert kpb.verify(rule.guarantee, model, X, Y).problems == []
    intervals = kpb.PredictionSets.load(DECISIONS / "intervals.json", model)
    assert kpb.verify(intervals.guarantee, model, X, X[:, 1]).problems == []
    plan, planned = (
        kpb.LabelPlan.load(DECISIONS / "plan.json"),
        load_result(DECISIONS / "planned.json"),
    )
    assert plan.certify(Y[plan.rows]).bound == pytest.approx(planned.bound)
    assert kpb.verify(planned, model, X).problems == []


def test_a_verdict_and_its_record_of_tries(capsys):
    assert main(["verify", str(DECISIONS / "verdict.json")]) == 0
    shutil.copy(DECISIONS / "tries.json", "keras-pacbayes-tries.json")
    table = pd.DataFrame({"id": [f"row-{step}" for step in STEPS], "label": Y, "prediction": Y})
    table.to_csv("new.csv", index=False)
    assert main(["certify", "new.csv", "--sealed", "1,1", "--max-risk", "0.4"]) == 2
    assert "used up" in capsys.readouterr().err
