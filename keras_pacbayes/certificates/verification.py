"""What `verify` returns, and whether the numbers and words of a result agree with each other."""

import math
import re
from dataclasses import dataclass, field

from keras_pacbayes._text import printable, some
from keras_pacbayes.bounds.budget import adds_up
from keras_pacbayes.bounds.classical import MINIMUM_ROWS, TOLERANCE
from keras_pacbayes.bounds.held_out import BETS, CLOPPER_PEARSON, GAFFKE, TRANSFERS
from keras_pacbayes.bounds.theorem import InconsistentError, Measurement, Theorem, expect, proved
from keras_pacbayes.certificates import certificate as single
from keras_pacbayes.certificates import evidence, rules
from keras_pacbayes.certificates.metrics import result as metrics
from keras_pacbayes.certificates.metrics import table
from keras_pacbayes.certificates.metrics.requirements import check_verdicts
from keras_pacbayes.certificates.results import Result
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.classification import ZeroOne
from keras_pacbayes.losses.resolving import recorded_loss

OTHER_KIND = "The model is not the one that was certified: no other kind can stand in for it."

_NUMBER = r"(\d[\d.]*(?:e-?\d+)?)(?<!\.)"
_SETTING = (
    r", (at a threshold of [^,]+|not counting [^,]+|averaged within each example"
    rf"|over at most its first [\d,]+ tokens|{evidence.OF_THE_MEAN})"
)
_MOST_NAMES = 100


@dataclass
class Verification:
    """What `verify` found. It is true if nothing contradicts the certificate.

    Attributes:
        certificate: the one that was looked at.
        checked: what was confirmed.
        not_checked: what was not looked at.
        problems: what contradicts the certificate.
        cautions: what does not, but should be known before relying on it.
    """

    certificate: Result
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        return "\n".join(
            line
            for title, items in self.sections().items()
            for line in (title, *(f"  - {printable(item)}" for item in items))
        )

    def sections(self) -> dict[str, list[str]]:
        """The lists by their headings, without empty ones."""
        titled = {
            "Failed": self.problems,
            "Caution": self.cautions,
            "Checked": self.checked,
            "Not checked": self.not_checked,
        }
        return {title: items for title, items in titled.items() if items}

    def note(self, holds: bool, confirmed: str, problem: str) -> bool:
        (self.checked if holds else self.problems).append(confirmed if holds else problem)
        return holds


def check_consistency(c: Result, found: Verification) -> list[str]:
    """Raises `InconsistentError`, or returns what the bounds rest on that cannot be looked at."""
    unverified = []
    if isinstance(c, single.Certificate):
        if text := check_arithmetic(c).wording.unverified:
            unverified.append(text)
        if "chernoff_events" in c.terms:
            unverified.append("The variance proxy or psi, which rest on the user's constants.")
        found.checked.append("The bound follows from the recorded terms.")
    elif isinstance(c, metrics.CertifiedMetrics):
        _check_metrics(c)
        found.checked.append("The bounds agree with the recorded counts.")
    elif isinstance(c, rules.CertifiedRule):
        _check_cuts(c)
        found.checked.append("The recorded counts meet the target.")
    else:
        unverified.append("The verdict: what was measured is sealed.")
    if not adds_up(c.delta_spent, c.delta):
        raise InconsistentError("the parts of delta do not add up to delta")
    _check_counts(c)
    _check_population(c)
    _check_assumptions(c)
    _check_loss(c)
    found.checked += ["The parts of delta add up.", "Its descriptions agree with each other."]
    if c.requirements:
        check_verdicts(c)
        found.checked.append("Judged again, the stored requirements get the stored verdicts.")
    if c.checksum and c.checksum != evidence.checksum_of(c):
        raise InconsistentError("it was edited after it was saved, since its checksum differs")
    return unverified


def check_arithmetic(c: single.Certificate) -> Theorem:
    """Returns its theorem, or raises `InconsistentError` unless its bound follows by that."""
    _check_ranges(c)
    if reason := single.unsoundness(c):
        raise InconsistentError(f"it is unsound, since {reason}")
    if (theorem := single.recorded_theorem(c)) is None:
        raise InconsistentError(
            f"the method {c.method[:40]!r} for the predictor {c.predictor[:40]!r} is not "
            "one that this version issues. If you added either, import its module first"
        )
    try:
        found = recorded_measurement(c)
        theorem.check(found)
        bound = proved(theorem, found)
        if round(single.exact_errors(c)) == evidence.MISCOUNTED_ERRORS and c.bound >= bound.value:
            return theorem
        for name, value in bound.steps.items():
            expect(name, c.terms[name], value)
    except KeyError as error:
        raise InconsistentError(f"the entry {error} is missing") from None
    except InconsistentError:
        raise
    except (ValueError, ArithmeticError, TypeError):
        raise InconsistentError("a term is outside its range") from None
    expect("bound", c.bound, evidence.loss_scale(c) * bound.value)
    return theorem


def recorded_measurement(c: single.Certificate) -> Measurement:
    risk, is_bounded = c.empirical_risk / evidence.loss_scale(c), "unbounded" not in c.terms
    return Measurement(risk, c.kl, c.n, c.terms, c.delta_spent, is_bounded, histogram=c.loss_counts)


def _check_ranges(c: single.Certificate) -> None:
    if not adds_up(c.delta_spent, c.delta):
        raise InconsistentError("the parts of delta do not add up to delta")
    if "previous_bound" in c.terms and "previous" not in c.delta_spent:
        raise InconsistentError("the earlier certificate's delta is not counted")
    signed = ("log_ratio", "log_partition")
    if negative := [name for name, value in c.terms.items() if value < 0 and name not in signed]:
        raise InconsistentError(f"`{negative[0][:40]}` is negative")
    if "pac_bayes" in c.delta_spent and c.n < MINIMUM_ROWS:
        raise InconsistentError("`n` is too small for a PAC-Bayes bound")
    has_its_kl = c.kl == (0 if c.predictor == evidence.GIBBS.name else None)
    has_its_ratio = ("log_ratio" in c.terms) == (c.predictor == evidence.DRAW.name)
    if "holdout" in c.delta_spent and not (has_its_kl and has_its_ratio):
        raise InconsistentError("its terms are not those of a hold-out bound on its predictor")
    if c.attack and any(value for name, value in c.terms.items() if name.endswith("draw_per_row")):
        raise InconsistentError("an attack is recorded, but the draws were made without one")


def _check_metrics(c: metrics.CertifiedMetrics) -> None:
    """Every bound must follow from the tallies."""
    if c.method not in table.NOT_COVERED or c.predictor not in evidence.KINDS:
        raise InconsistentError("its method is not one that this version of keras-pacbayes issues")
    if reason := metrics.unsoundness_of_rates(c.tallies):
        raise InconsistentError(f"it is unsound, since {reason}")
    try:
        _check_questions(c)
        _check_tallies(c)
        for answer in c.answers:
            again = table.answer(answer, metrics.tallies_for(c, answer))
            for name in ("bound", "measured", "n"):
                expect(f"{answer.metric}.{name}", vars(answer)[name] or 0, vars(again)[name] or 0)
    except InconsistentError:
        raise
    except (KeyError, ValueError, ArithmeticError, TypeError, AssertionError):
        raise InconsistentError("a term is missing, or outside its range") from None


def _check_questions(c: metrics.CertifiedMetrics) -> None:
    """Each question is answered once in each subset, and each tally serves an answer."""
    count = c.class_count
    if not c.answers:
        raise InconsistentError("it has no answers")
    if c.class_names and len(c.class_names) != count:
        raise InconsistentError("`class_names` contradicts the number of classes")
    for answer in c.answers:
        has_classes = table.metric_named(answer.metric).per_class
        if answer.metric == table.BALANCED_ACCURACY:
            fits = answer.classes == list(range(count))
        else:
            fits = bool(answer.classes) == has_classes and {*answer.classes} <= {*range(count)}
        if not fits or (answer.value and not answer.column):
            raise InconsistentError(f"an answer for {answer.metric} has the wrong classes or slice")

    rates = {rate for answer in c.answers for rate in table.rates_for(answer, count, c.tally_of)}
    if len(c.tallies) != len(rates) or rates != c.tally_of.keys():
        raise InconsistentError("a tally has no answer, or an answer has no tally")
    given = {(answer.metric, *answer.classes, answer.subset) for answer in c.answers}
    questions, subsets = {key[:-1] for key in given}, {("", ""), *(key[-1] for key in given)}
    if not len(c.answers) == len(given) == len(questions) * len(subsets):
        raise InconsistentError("an answer is missing for a slice, or is there twice")
    for metric, *classes in questions:
        is_mean = len(classes) > 1 and table.metric_named(str(metric)).per_class
        if is_mean and any((metric, label) not in questions for label in classes):
            raise InconsistentError("an answer is missing for a class")
    if ((table.ERROR_INCREASE,) in questions) != ("baseline" in c.digests):
        raise InconsistentError("its answers contradict whether it has a baseline")


def _check_tallies(c: metrics.CertifiedMetrics) -> None:
    expect("delta_spent", c.delta_spent["metrics"], math.fsum(t.delta for t in c.tallies))
    if c.terms.get("log_priors", 0) < 0:
        raise InconsistentError("`log_priors` is negative")
    for tally in c.tallies:
        expected = table.RateBound.of(c)(
            tally.event, tally.measured, tally.n, tally.delta, tally.changed
        )
        # The groups' values are not recorded, and a bound that SciPy got too high still holds.
        is_exact = c.method == CLOPPER_PEARSON.name
        is_miscounted = is_exact and round(tally.measured * tally.n) == evidence.MISCOUNTED_ERRORS
        is_higher = (
            c.method in (GAFFKE.name, BETS.name) or is_miscounted
        ) and tally.bound > expected
        follows = is_higher or math.isclose(tally.bound, expected, rel_tol=TOLERANCE)
        if tally.n > c.rows or tally.event in table.NOT_COVERED[c.method][0] or not follows:
            event = tally.event[:40]
            raise InconsistentError(f"a bound on {event!r} does not follow from its count")


def _check_cuts(c: rules.CertifiedRule) -> None:
    if c.metric not in rules.METRICS or c.method not in (CLOPPER_PEARSON.name, GAFFKE.name):
        raise InconsistentError("its method is not one that this version of keras-pacbayes issues")
    spent = math.fsum(cut.delta for cut in c.cuts)
    if not c.cuts or spent > c.delta_spent.get("rule", 0) * (1 + TOLERANCE):
        raise InconsistentError("its thresholds spend more of delta than it records")
    for cut in (cut for cut in c.cuts if cut.threshold is not None):
        bound = table.RateBound.of(c)(table.ERROR, cut.measured, cut.n, cut.delta)
        if cut.n > c.rows or evidence.is_below(1 - c.target, bound):
            raise InconsistentError("a threshold does not follow from its count")


def _agree(holds: object, first: str, second: str) -> None:
    if not holds:
        raise InconsistentError(f"`{first}` contradicts `{second}`")


def _check_counts(c: Result) -> None:
    _agree(c.duplicates in ("unknown", "copies", "natural"), "duplicates", "n")
    _agree(c.unit in ("example", "distinct input", "group"), "unit", "n")
    # A transfer has the smaller n of two models' readings of its rows.
    counts_every_row = c.unit == "example" and c.method not in TRANSFERS
    _agree(c.n == c.rows if counts_every_row else c.n <= c.rows, "rows", "n")
    if c.unit == "distinct input":
        _agree(c.duplicates != "natural" and c.n < c.rows, "unit", "n")
    if c.method in (CLOPPER_PEARSON.name, BETS.name) and "labels" not in c.terms:
        _agree((c.unit == "group") == (c.method == BETS.name), "unit", "method")
    if c.method == GAFFKE.name and isinstance(c, metrics.CertifiedMetrics):
        _agree(c.unit == "group", "unit", "method")


def _check_population(c: Result) -> None:
    try:
        scope = evidence.Scope(c.leaves_out)
        expected = [scope.population()]
        if "class" in c.terms:
            label = int(c.terms["class"])
            name = c.class_names[label] if c.class_names else label
            # Format 1 named the class last.
            expected = [scope.population(name), f"{expected[0]} whose true class is {label}"]
    except LookupError:
        expected = []
    unquoted = [text.replace("'", "") for text in expected]
    _agree(c.population.replace("'", "") in unquoted, "population", "leaves_out` or `terms")
    _agree(not c.leaves_out or evidence.COPIES in c.provisos, "provisos", "leaves_out")
    is_declared = any(text.startswith(evidence.DECLARED_TAILS) for text in c.provisos)
    _agree(is_declared or "chernoff_events" not in c.terms, "provisos", "terms")


def _check_assumptions(c: Result) -> None:
    _agree(any("independent" in text for text in c.assumptions), "assumptions", "method")
    _agree(len({*c.class_names}) == len(c.class_names), "class_names", "class_names")
    for text in c.assumptions:
        if re.match(r"The \w+'s classes, numbered from 0", text):
            listed = some(c.class_names, _MOST_NAMES)
            _agree(c.class_names and f" {listed}," in text, "class_names", "assumptions")
        if drawn := re.match(r"The (\w+) were drawn independently", text):
            _agree((drawn[1] == "groups") == (c.unit == "group"), "unit", "assumptions")


def _check_loss(c: Result) -> None:
    try:
        losses = recorded_loss(c.loss_config)[0]
    except ValueError:
        raise InconsistentError("`loss_config` is not that of a loss") from None
    thresholds = {f"{part['threshold']:g}" for part in c.loss_config if "threshold" in part}
    if c.loss_config:
        worded = {*re.findall(f"exceeds {_NUMBER}", c.loss_definition)}
        _agree(thresholds - {"0.5"} <= worded <= thresholds, "loss_config", "loss_definition")
        readings = {"logits" if part["from_logits"] else "probabilities" for part in c.loss_config}
        worded = {*re.findall(r"Outputs are (logits|probabilities)\.", c.loss_definition)}
        _agree(worded <= readings, "loss_config", "loss_definition")
    if isinstance(c, single.Certificate):
        _check_quantity(c, losses, thresholds)
    elif isinstance(c, metrics.CertifiedMetrics):
        _agree([type(each) for each in losses.values()] == [ZeroOne], "loss_config", "answers")


def _check_quantity(
    c: single.Certificate, losses: dict[str, BoundedLoss], thresholds: set[str]
) -> None:
    rest = c.quantity.removeprefix("next-token ")
    if c.attack:
        # Format 1 did not say which attack.
        rest, count = re.subn(rf" under attack( \({re.escape(c.attack)}\))?(?=,|$)", "", rest)
        _agree(count, "attack", "quantity")
    _agree(" under attack" not in rest, "attack", "quantity")
    if not losses:  # A user's own loss has no settings to compare with.
        return
    name = "+".join(dict.fromkeys(loss.name for loss in losses.values()))
    _agree(c.loss == name and "unbounded" not in c.terms, "loss", "loss_config")
    if all("high" in part for part in c.loss_config):  # Other scales depend on the outputs.
        scale = max(loss.scale(1) for loss in losses.values())
        _agree(math.isclose(scale, evidence.loss_scale(c)), "loss_config", "terms")
    noun = " and ".join(dict.fromkeys(loss.noun for loss in losses.values())).rstrip(",")
    form = rf"{re.escape(noun)},?( \((output|averaged over outputs) .+\))?({_SETTING})*,?"
    _agree(re.fullmatch(form, rest), "quantity", "loss_config")
    _agree({*re.findall(f"threshold of {_NUMBER}", rest)} <= thresholds, "quantity", "loss_config")
    is_of_the_mean = any(part.get("is_of_the_mean") for part in c.loss_config)
    _agree(is_of_the_mean == (evidence.OF_THE_MEAN in rest), "quantity", "loss_config")
    ignores = any(loss.ignore_label is not None for loss in losses.values())
    _agree(ignores or "not counting" not in rest, "quantity", "loss_config")
