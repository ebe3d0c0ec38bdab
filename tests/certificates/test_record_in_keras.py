"""Stored results of Keras models."""

import pytest
import stored
from test_record import STORED

import keras_pacbayes as kpb
from keras_pacbayes.certificates.results import load_result


@pytest.mark.parametrize("path", [path for path in STORED if path.name == "metrics.json"])
def test_stored_metrics_are_counted_again(path):
    result, extras = load_result(path), {"slices": stored.SLICES}
    if "baseline" in result.digests:
        extras["baseline"] = stored.baseline
    found = kpb.verify(result, stored.lora_base(), *stored.ROWS, **extras)
    assert found.problems == []
    assert "Measured again by 'half', the counts are as recorded." in found.checked


def test_the_script_for_fixtures_writes_metrics_with_their_verdicts(tmp_path):
    stored.write_metrics(tmp_path / "metrics.json")
    test_stored_metrics_are_counted_again(tmp_path / "metrics.json")
    found = load_result(tmp_path / "metrics.json")
    assert found.requirements == {"error<=0.99": True, "f1[b]@half>=0.9": False}
