"""What a result stores beside its bounds, and what `verify` makes of stored and edited files."""

import dataclasses
import hashlib
import json
from datetime import UTC, date, datetime

import numpy as np
import pytest
from scipy import stats
from support_numpy import ROOT, noisy_signs

import keras_pacbayes as kpb
from keras_pacbayes.certificates.evidence import claim_digest, describe_files
from keras_pacbayes.certificates.metrics.requirements import judge, max_risk, with_requirements
from keras_pacbayes.certificates.results import load_result
from keras_pacbayes.guarantees.verifying import check_files

X, Y = noisy_signs(600, noise=0.1)
SLICES = {"ward": np.tile([1.0, 2.0, np.nan], 200)}
RELEASED = ROOT / "tests/fixtures/format_2/draw.json"
RELEASED_METRICS = ROOT / "tests/stored_metrics/format_1/metrics.json"
STORED = [
    path
    for path in sorted(ROOT.glob("tests/*/format_*/*.json"))
    if {"bound", "answers"} & json.loads(path.read_text()).keys()
]


def score(rows):
    return 1 / (1 + np.exp(-rows[:, 0]))


def old_score(rows):
    return score(rows - 1)


def metrics(*asked, y=Y, **options):
    return kpb.certify_metrics(score, X, y, *asked, held_out=True, **options)


@pytest.fixture(scope="module")
def gate():
    options = {"slices": SLICES, "baseline": old_score, "baseline_threshold": 0.4}
    return metrics(["error", "accuracy"], require=["error<=0.3", "error@ward<=0.05"], **options)


@pytest.fixture
def reopened(tmp_path):
    def reopen(source, edit=None, **changes):
        content = {**json.loads(source.read_text()), **changes}
        if edit:
            edit(content)
        (tmp_path / "edited.json").write_text(json.dumps(content))
        return load_result(tmp_path / "edited.json")

    return reopen


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_stored_result_verifies_and_does_so_when_saved_again(path, tmp_path):
    found = load_result(path)
    assert kpb.verify(found).problems == []
    found.save(tmp_path / "again.json")
    again = load_result(tmp_path / "again.json")
    assert again == found
    assert kpb.verify(again)


def test_a_released_file_has_no_record(tmp_path):
    found = load_result(RELEASED)
    assert (found.date, found.files, found.requirements) == ("", {}, {})
    kpb.write_report(found, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "No requirement was set" in page
    assert "Not recorded" in page


def test_released_metrics_say_that_their_rows_were_only_declared_unseen():
    assert "(declared, not checked)" in str(load_result(RELEASED_METRICS)).splitlines()[0]
    assert "declared" not in str(load_result(RELEASED)).splitlines()[0]


def test_a_key_is_found_however_it_is_spelt():
    found = metrics("f1", y=Y + 1, slices=SLICES, class_names=[1, 2])
    assert found["f1", 1].classes == found["f1", "1.0", "ward", "02"].classes == [0]
    assert [found[key].bound for key in found] == [each.bound for each in found.answers]
    assert ("f1", 0) not in found


def test_the_date_moves_nothing():
    found = kpb.holdout_bound(score, X, Y)
    assert 0 <= (datetime.now(UTC).date() - date.fromisoformat(found.date)).days <= 1
    earlier = dataclasses.replace(found, date="2020-01-01")
    assert (earlier, str(earlier), claim_digest(earlier)) == (
        found,
        str(found),
        claim_digest(found),
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"quantity": "false-negative rate"},
        {"quantity": "error rate, at a threshold of 0.2,"},
        {"quantity": "error rate under attack"},
        {"loss": "squared_error"},
        {"loss_config": [{"output": "head", "from_logits": True, "name": "brier"}]},
        {
            "loss_config": [
                {"output": "o", "from_logits": True, "name": "zero_one", "threshold": 0.2}
            ]
        },
        {"rows": 30_000},
        {"unit": "group"},
        {"unit": "distinct input"},
        {"attack": "PGD with epsilon 0.3"},
        {"assumptions": []},
        {"population": "all patients"},
        {"population": "new data whose true class is 1"},
        {"leaves_out": ["seen_by_prior"]},
        {
            "population": "new data with no input that the prior saw in training",
            "leaves_out": ["seen_by_prior"],
        },
        {"duplicates": "none"},
    ],
    ids=str,
)
def test_a_released_certificate_whose_fields_contradict_each_other_fails(reopened, changes):
    assert "contradicts" in kpb.verify(reopened(RELEASED, **changes)).problems[0]


def without(part, **fields):
    def edit(content):
        content[part] = [each for each in content[part] if not fields.items() <= each.items()]

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without("answers"), "no answers"),
        (without("answers", value="second"), "a tally has no answer"),
        (without("answers", metric="auc"), "a tally has no answer"),
        (without("tallies", value="second"), "has no tally"),
        (lambda content: content["answers"].append(content["answers"][0]), "twice"),
        (lambda content: content["answers"][0].update(classes=[0, 1]), "wrong classes"),
        (lambda content: content["class_names"].reverse(), "`class_names` contradicts"),
        (lambda content: content["class_names"].clear(), "`class_names` contradicts"),
        (lambda content: content["digests"].update(baseline="0"), "has a baseline"),
    ],
)
def test_released_metrics_that_contradict_themselves_fail(reopened, edit, message):
    assert message in kpb.verify(reopened(RELEASED_METRICS, edit)).problems[0]


def test_any_other_edit_shows_in_the_checksum_and_saving_does_not_hide_it(gate, reopened, tmp_path):
    gate.save(path := tmp_path / "gate.json")
    assert kpb.verify(reopened(path, terms={k: float(v) for k, v in gate.terms.items()}))
    for changes in [{"provisos": []}, {"date": "2020-01-01"}, {"requirements": {}}]:
        reopened(path, **changes).save(tmp_path / "again.json")
        assert "checksum" in kpb.verify(load_result(tmp_path / "again.json")).problems[0]
    dropped = reopened(path, without("answers", metric="accuracy", value="2"))
    assert "missing for a slice" in kpb.verify(dropped).problems[0]
    passed = dataclasses.replace(gate, requirements=dict.fromkeys(gate.requirements, True))
    assert "contradict its verdict on 'error@ward<=0.05'" in kpb.verify(passed).problems[0]


def test_slices_and_the_baseline_are_counted_again(gate):
    def verified(**extras):
        return kpb.verify(gate, score, X, Y, **extras)

    assert "slice 'ward': it was not given" in " ".join(verified().not_checked)
    whole = verified(slices=SLICES, baseline=old_score)
    assert whole
    assert "not given" not in str(whole)
    assert "by 'ward'" in verified(slices={"ward": 3 - SLICES["ward"]}).problems[0]
    assert "its value '3'" in verified(slices={"ward": SLICES["ward"] + 1}).problems[0]
    assert not verified(baseline=score)


@pytest.mark.parametrize(("n", "wrong_bound"), [(70_081, 0.00311), (10_089, 0.250806)])
def test_what_scipy_made_of_999_errors_is_unsound_or_only_loose(n, wrong_bound):
    x = np.arange(n)[:, None]
    rows = (lambda r: r[:, 0] % 2, x, (x[:, 0] % 2) ^ (x[:, 0] < 999))
    single = dataclasses.replace(kpb.holdout_bound(*rows), bound=wrong_bound)
    several = kpb.certify_metrics(*rows, held_out=True)
    parts = {
        name: [dataclasses.replace(getattr(several, name)[0], bound=wrong_bound)]
        for name in ("answers", "tallies")
    }
    several = dataclasses.replace(several, **parts)
    is_sound = wrong_bound >= stats.beta.ppf(0.95, 1001, n - 1000)
    for found in (single, several):
        assert bool(kpb.verify(found)) == is_sound
        assert ("unsound" in str(kpb.verify(found))) != is_sound
        assert ("With probability" in str(found)) == is_sound
    assert ("With probability" in str(several["error"])) == is_sound


def test_a_verdict_is_true_by_itself(gate):
    assert gate.requirements == {"error<=0.3": True, "error@ward<=0.05": False}
    met, failed, added = judge(gate, ["error<=0.3", "error_increase<=0.5"])
    assert met.verdict.startswith(
        "Met: with probability at least 95%, the model's error rate at a threshold of 0.5 on new "
        "data drawn like these 600 rows is at most"
    )
    assert met.verdict.endswith(f"{gate.provisos[-1]}; the rows are taken to be independent.")
    assert failed.verdict.startswith("Not met: it is only certified that, with probability")
    assert added.verdict.startswith("Met (added after the result was issued): with")
    assert "at a threshold of 0.5 (the baseline's threshold is 0.4) on" in added.verdict
    assert f"on these rows is {100 * np.mean((old_score(X) > 0.4) != Y):.3g}%" in str(gate)


@pytest.mark.parametrize(
    ("value", "is_met"), [("2", True), ("2.0", True), ("02", True), ("", True), ("3", False)]
)
def test_a_slices_value_is_found_however_it_is_spelt_and_fails_without_rows(gate, value, is_met):
    assert judge(gate, f"error@Ward={value}<=0.4")[-1].is_met == is_met


def test_with_named_classes_a_requirement_names_one_or_holds_for_all():
    labels = np.where((X[:, 0] > 0) & (np.arange(600) % 2 == 0), "healthy", "cancer")
    named = {"y": labels, "class_names": ["cancer", "healthy"]}

    def verdicts(*required, **options):
        return metrics(**named, require=required, **options).requirements

    assert verdicts("sensitivity>=0.9") == {"sensitivity>=0.9": False}
    assert verdicts("sensitivity>=0.9", classes="healthy") == {"sensitivity[healthy]>=0.9": True}
    both = verdicts("sensitivity[HEALTHY]>=0.9", "sensitivity>=0.9", "sensitivity[mean]>=0.7")
    assert [*both.values()] == [True, False, True]
    (later,) = judge(metrics("sensitivity", **named, classes="healthy"), "sensitivity>=0.9")
    assert not later.is_met
    assert "'sensitivity[healthy]>=0.9'" in later.verdict
    with pytest.raises(ValueError, match="no class 'ill'"):
        verdicts("sensitivity[ill]>=0.9")


def test_of_0_and_1_a_requirement_is_for_1():
    y = (X[:, 0] > 0) & (np.arange(600) % 2 == 0)
    found = metrics(y=y.astype(int), require=["sensitivity>=0.9", "sensitivity[0]>=0.9"])
    assert [*found.requirements.values()] == [True, False]


def test_metrics_that_a_constant_would_match_say_so():
    text = " ".join(str(metrics(y=np.arange(600) < 60)).split())
    assert "no better than always predicting the commonest class" in text
    assert "gives 10% on these rows" in text
    assert "no better" not in str(metrics())


def test_the_report_opens_with_the_verdict_the_date_and_the_files(tmp_path):
    (data := tmp_path / "rows.csv").write_bytes(b"label,prediction\n")
    found = with_requirements(kpb.holdout_bound(score, X, Y), max_risk(0.3))
    files = describe_files({"data": data, "model": tmp_path, "baseline": None})
    dataclasses.replace(found, files=files).save(tmp_path / "c.json")
    found = load_result(tmp_path / "c.json")

    def opening(**options):
        kpb.write_report(found, tmp_path / "r.html", **options)
        return (tmp_path / "r.html").read_text().partition("With probability")[0]

    sha256 = hashlib.sha256(data.read_bytes()).hexdigest()
    assert [
        part for part in ("PASS", found.date, "rows.csv", sha256) if part not in opening()
    ] == []
    assert "afterwards" not in opening()
    assert all(part in opening(require="risk<=1%") for part in ("FAIL", "Added afterwards"))

    verification = kpb.verify(found)
    check_files(verification, {"data": data})
    assert f"{sha256}, as recorded" in verification.checked[-1]
    data.write_bytes(b"other")
    check_files(verification, {"data": data})
    assert "not that of 'rows.csv'" in verification.cautions[0]
