"""The baseline that a model is compared with."""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from keras_pacbayes._text import some
from keras_pacbayes.certificates.metrics.result import CertifiedMetrics
from keras_pacbayes.certificates.scope import IN_KERAS, MEAN
from keras_pacbayes.data.classes import are_counted, counted, positions_of
from keras_pacbayes.data.sources import Given
from keras_pacbayes.errors import CertificationError, naming
from keras_pacbayes.guarantees import classes
from keras_pacbayes.guarantees.auditing import Audit, check
from keras_pacbayes.guarantees.counting import Observations, observe
from keras_pacbayes.guarantees.predictor import Predictor
from keras_pacbayes.guarantees.reading import Declared, Reading, Sample, read_sample, trial_inputs
from keras_pacbayes.losses.base import highest_decides
from keras_pacbayes.losses.classification import ZeroOne
from keras_pacbayes.losses.model_loss import with_class_axis
from keras_pacbayes.losses.resolving import NO_CLASS, DecisionRule

# In standard deviations. Chance exceeds it about once in 30,000 times.
_BEYOND_CHANCE = 4


class Baseline(NamedTuple):
    """What its `predict` computes, on rows that are held out from it.

    Attributes:
        places: for each of its classes, the position among the model's.
        has_threshold: whether the user gave one.
    """

    audit: Audit
    rule: DecisionRule
    places: np.ndarray
    has_threshold: bool = False

    def predictions(self) -> np.ndarray:
        """As positions among the model's classes."""
        meter = self.audit.meter()
        own = observe(meter, meter.covered(MEAN)).predicted[0]
        return np.where(own == NO_CLASS, NO_CLASS, self.places[own])

    def error(self, seen: Observations) -> float:
        return round(float(self.audit.rows.shares[0] @ seen.baseline_is_wrong), 12)

    def terms(self, seen: Observations) -> dict[str, float]:
        """Its measured error, and how `verify` is to read it."""
        terms = {"baseline_error": self.error(seen)}
        if self.audit.predictor.has_scores:
            terms["baseline_from_logits"] = int(self.rule.from_logits)
        if not highest_decides(_columns(self.audit), self.rule.loss.threshold):
            terms["baseline_threshold"] = self.rule.loss.threshold
        if self.places.tolist() == [1, 0]:
            terms["baseline_reversed"] = 1
        return terms

    def assumption(self) -> str:
        return (
            "The baseline was fixed without these rows too. For it: "
            f"{self.rule.loss.decision_rule(_columns(self.audit))}"
        )

    def check(self, seen: Observations) -> None:
        """Whatever handicaps the baseline flatters the model, so signs of misreading are refused.

        Losing to a constant is honest for a model that seeks a rare class. It then still tells the
        commonest class from the others, and its threshold is known.
        """
        assert seen.baseline is not None
        has_scores, names = self.audit.predictor.has_scores, self.audit.rows.source.form.classes
        if not has_scores and (others := np.sum(seen.baseline == NO_CLASS)):
            raise CertificationError(
                f"For {others:,} rows the baseline returns none of the classes {some(names)}. Give "
                "it the labels' names or numbers. If there are more, list all as `class_names=`."
            )
        is_common = seen.labels == np.bincount(seen.labels).argmax()
        worth = self.audit.rows.n / len(is_common)
        count = len(self.places)
        if has_scores and not are_counted(names) and _fits_another_order(seen, count, worth):
            raise CertificationError(
                "The baseline errs far less with its classes in another order, so it seems to be "
                "misread. Give its classes in the model's order, and one score as that of the "
                "second class."
            )
        extra_errors = seen.baseline_is_wrong.astype(int) - ~is_common
        if not _is_above_zero(extra_errors, worth):
            return
        says_common = seen.baseline == seen.labels[is_common][0]
        agreement = (is_common - is_common.mean()) * (says_common - says_common.mean())
        is_informative = _is_above_zero(agreement, worth)
        if is_informative and (self.has_threshold or not has_scores or count > 2):
            return
        remedy = (
            "Pass the threshold that it is used with as `baseline_threshold=`, even if that is 0.5."
            if is_informative
            else "Give its classes in the model's order, and one score as that of the second class."
        )
        raise CertificationError(
            f"The baseline errs on {seen.baseline_is_wrong.mean():.1%} of the rows, and always "
            f"predicting the commonest class on {1 - is_common.mean():.1%}, so it seems to be "
            f"misread. {remedy}"
        )


class Comparison(NamedTuple):
    """The rows that were `given`, and the `model`'s sample of those that `kept` marks."""

    given: Given
    model: Sample
    kept: np.ndarray

    def with_baseline(
        self, baseline: Predictor, reading: Reading, declared: Declared, threshold: float | None
    ) -> Baseline:
        """`reading` is the model's. Its `from_logits` is for whichever does not show that."""
        count = classes.single_label_classes(self.model.loss)
        names = self.model.rows.source.form.classes or counted(count)
        # Where two classes were only sorted, the baseline must show its order by itself.
        singles_out = _columns(self.model) == 1 or reading.loss.threshold != 0.5
        with naming("baseline"):
            if not (reading.class_names or baseline.form.classes or are_counted(names)):
                classes.check_may_be_sorted(baseline.history)
            is_shown = baseline.returns_logits(trial_inputs(baseline, self.given.x)) is not None
        own = Reading(
            loss=ZeroOne(0.5 if threshold is None else threshold),
            from_logits=None if is_shown else reading.from_logits,
            class_names=names if count > 2 or singles_out or reading.class_names else (),
        )
        return self._audited(baseline, own, declared)._replace(has_threshold=threshold is not None)

    def as_recorded(self, baseline: Predictor, claim: CertifiedMetrics) -> Baseline:
        """For `verify`: the baseline, read as it was for `claim`."""
        terms, names = claim.terms, (*claim.class_names,) or counted(claim.class_count)
        from_logits = terms.get("baseline_from_logits")
        own = Reading(
            loss=ZeroOne(terms.get("baseline_threshold", 0.5)),
            from_logits=None if from_logits is None else bool(from_logits),
            class_names=names[::-1] if terms.get("baseline_reversed") else names,
        )
        return self._audited(baseline, own, Declared(held_out=True, prevalence="rows"))

    def _audited(self, baseline: Predictor, reading: Reading, declared: Declared) -> Baseline:
        rows, names = self.model.rows, baseline.form.classes or reading.class_names
        if baseline.kind.name in IN_KERAS and are_counted(names):
            names = ()
        reading = reading._replace(duplicates=rows.duplicates, class_names=names)
        declared = declared._replace(subject="the baseline")
        with naming("baseline"):
            rows.census.require_one_order("The two models are compared row by row")
            own = read_sample(baseline, self.given, reading, declared).part(self.kept)
            count, needed = map(classes.single_label_classes, (own.loss, self.model.loss))
            if count != needed:
                raise ValueError(f"It has {count} classes, and the model has {needed}.")
            places = _places(own.rows.source.form.classes, rows.source.form.classes, count)
            rule = DecisionRule.of(own.loss, "`baseline`")
            return Baseline(check(baseline, own, declared), rule, places)


def _columns(sample: Sample) -> int:
    return int(with_class_axis(sample.loss.shapes[0])[-1])


def _places(own: tuple[str, ...], names: tuple[str, ...], count: int) -> np.ndarray:
    if are_counted(own) or are_counted(names):
        return np.arange(count)
    places = positions_of(np.array(own, object), names)
    if (places < 0).any():
        raise ValueError(f"Its classes are {some(own)}, and the model's are {some(names)}.")
    return places


def _is_above_zero(values: np.ndarray, worth: float) -> bool:
    """Whether their sum is, beyond chance. A row counts as `worth` independent ones."""
    spread = math.sqrt(np.square(values).sum() / worth)
    return bool(values.sum() > _BEYOND_CHANCE * spread)


def _fits_another_order(seen: Observations, count: int, worth: float) -> bool:
    """Half of the rows choose the order of its classes, and the others test it."""
    assert seen.baseline is not None
    said, labels = (each[seen.baseline != NO_CLASS] for each in (seen.baseline, seen.labels))
    confusion = np.zeros((count, count))
    np.add.at(confusion, (said[::2], labels[::2]), 1)
    _, order = linear_sum_assignment(confusion, maximize=True)
    gains = (order[said] == labels).astype(int) - (said == labels)
    return _is_above_zero(gains[1::2], worth)
