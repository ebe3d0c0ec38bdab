"""The kinds of result that `verify` and a report take."""

from types import ModuleType
from typing import Any

from keras_pacbayes import _files as files
from keras_pacbayes.certificates import certificate, rules, sealed
from keras_pacbayes.certificates.metrics import result as metrics

Result = (
    certificate.Certificate | metrics.CertifiedMetrics | rules.CertifiedRule | sealed.SealedVerdict
)

_WORDS = {
    certificate.Certificate: certificate,
    metrics.CertifiedMetrics: metrics,
    rules.CertifiedRule: rules,
    sealed.SealedVerdict: sealed,
}


def words_for(result: Result) -> ModuleType:
    """The module with its `headline`, `warnings`, `summary` and `sections`."""
    return _WORDS[type(result)]


def require_result(result: Any) -> Result:
    if not isinstance(result, Result):
        raise ValueError(
            "`certificate` must be a `Certificate` or `CertifiedMetrics`, as `certify` and "
            "`Certificate.load` return, or the `guarantee` of a threshold or of sets. Received: an "
            f"object of type {type(result).__name__}"
        )
    return result


def load_result(path: files.FilePath) -> Result:
    match files.kind_of(path):
        case metrics.KIND:
            return metrics.CertifiedMetrics.load(path)
        case rules.KIND:
            return rules.CertifiedRule.load(path)
        case sealed.KIND:
            return sealed.SealedVerdict.load(path)
    return certificate.Certificate.load(path)
