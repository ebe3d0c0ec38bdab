"""Reading the JSON files of earlier formats."""

import re
from typing import Any

from keras_pacbayes.certificates import evidence
from keras_pacbayes.data.footprint import Footprint

Content = dict[str, Any]

ONLY_LABELLED = "Positions that would carry the ignored label are outside both bounds."
_NARROWED_IN_FORMAT_1 = "with no input that the prior saw"
_BASELINE_THRESHOLD = re.compile(r"The baseline was fixed .* exceeds (\d[\d.e-]*)\.")


def certificate(content: Content, version: int) -> Content:
    if version == 1:
        content = {"input_dtypes": [], **_with_scope(content)}
    content = {"class_names": [], **content}
    return content if version >= 3 else {"loss_counts": {}, **_with_record(content)}


def metrics(content: Content, version: int) -> Content:
    if version >= 2:
        return content
    # Format 1 had the baseline's threshold only in words.
    match = _BASELINE_THRESHOLD.search(str(content.get("assumptions")))
    if match and isinstance(terms := content.get("terms"), dict):
        content = {**content, "terms": {"baseline_threshold": float(match[1]), **terms}}
    return _with_record(content)


def rule(content: Any, version: int) -> Any:
    return {"columns": [], **content} if version == 1 and isinstance(content, dict) else content


def guarantee_of_format_1(content: Content, prior_rows: Footprint, counting: list[str]) -> Content:
    """The last two arguments come from the model, and give what the file lacks."""
    upgraded = _with_scope(content)
    upgraded["omits_common_input"] = evidence.omits_common_input(
        prior_rows, upgraded.pop("leaves_out")
    )
    upgraded["only_labelled"] = ONLY_LABELLED in str(content.get("assumptions"))
    return {**upgraded, "counting": counting}


def _with_record(content: Content) -> Content:
    """Adds what came with certificates of format 3, and metrics of format 2."""
    empty = {"date": "", "files": {}, "requirements": {}, "checksum": "", "seen_inputs": ""}
    # Only the assumptions said that the training rows were unknown.
    is_checked = content.get("prior") or "rows were compared with" in str(content.get("checks"))
    if not is_checked and isinstance(provisos := content.get("provisos"), list):
        content = {**content, "provisos": [*provisos, evidence.declared_unseen()]}
    return {**empty, **content}


def _with_scope(content: Content) -> Content:
    """Adds the fields of a scope to a certificate or guarantee, which had only its sentence."""
    upgraded = {"leaves_out": [], "provisos": [], "cautions": [], **content}
    population = content.get("population")
    if isinstance(population, str) and _NARROWED_IN_FORMAT_1 in population:
        words = evidence.LEFT_OUT[evidence.SEEN_BY_PRIOR]
        upgraded["population"] = population.replace(_NARROWED_IN_FORMAT_1, words, 1)
        upgraded |= {"leaves_out": [evidence.SEEN_BY_PRIOR], "provisos": [evidence.COPIES]}
    if isinstance(content.get("terms"), dict) and "chernoff_events" in content["terms"]:
        upgraded["provisos"] = [*upgraded["provisos"], evidence.DECLARED_TAILS]
    return upgraded
