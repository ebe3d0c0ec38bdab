"""Choosing a threshold for abstaining, what is then proved, and how the two are stored."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import keras
import msgspec
import numpy as np
from scipy import sparse

from keras_pacbayes import _files as files
from keras_pacbayes._files import Finite, Probability
from keras_pacbayes._text import printable, rounded_up, wrapped
from keras_pacbayes.backend.outputs import SAME_LAYERS, has_signature, output_ranks
from keras_pacbayes.bounds import derived
from keras_pacbayes.bounds.budget import Budget, divided
from keras_pacbayes.certificates import evidence, migrations
from keras_pacbayes.certificates.certificate import Certificate, require_certificate
from keras_pacbayes.certificates.migrations import ONLY_LABELLED
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.data.classes import label_in_words
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees.rates import Rates, Search
from keras_pacbayes.guarantees.verifying import verify
from keras_pacbayes.losses import ExpectedError, ZeroOne
from keras_pacbayes.losses.resolving import DecisionRule, LossConfig, recorded_loss
from keras_pacbayes.models.digests import weights_digest, with_preprocessor
from keras_pacbayes.models.history import history_of, network_of
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import require_stochastic

# Fine where thresholds usually land, and reaching down to very confident networks.
_CONTINUOUS_GRID = np.concatenate(
    [
        np.geomspace(1e-12, 1e-2, 40, endpoint=False),
        np.geomspace(1e-2, 0.5, 40, endpoint=False),
        np.linspace(0.5, 1, 21),
    ]
)

METHOD = "markov"

_NEW_DRAWS = "Both bounds average over new draws. They do not cover one frozen set of draws."


class Scored(NamedTuple):
    """The fields are those of `Predictions`."""

    classes: np.ndarray
    risk: np.ndarray
    probabilities: np.ndarray
    unmasked: np.ndarray


class Choice(NamedTuple):
    threshold: float
    rejection_rate: float
    error: float | None


class Positions(NamedTuple):
    """Some of each row's positions, by the lowest threshold that accepts them.

    Attributes:
        by_threshold: sparse, and shaped (rows, thresholds + 1).
        totals: what each row's count is a share of.
    """

    by_threshold: sparse.csc_array
    totals: np.ndarray

    def accepted_share(self, index: int) -> np.ndarray:
        return self.by_threshold[:, : index + 1].sum(axis=1) / np.maximum(self.totals, 1)

    def rejected_share(self, index: int) -> np.ndarray:
        return self.by_threshold[:, index + 1 :].sum(axis=1) / np.maximum(self.totals, 1)


class Tally(NamedTuple):
    """`labelled` and `wrong` are empty without labels.

    Attributes:
        whole_rows: whether the network makes one prediction per row.
    """

    rows: Rows
    thresholds: np.ndarray
    whole_rows: bool
    unmasked: Positions
    labelled: Positions
    wrong: Positions

    def rejection_bound(self, index: int, delta: float) -> float:
        rejected = self.unmasked.rejected_share(index)
        return Rates(self.rows.readings).bound(rejected, np.ones(len(rejected)), delta)

    def errors(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's share that is accepted and wrong, and that is accepted."""
        return self.wrong.accepted_share(index), self.labelled.accepted_share(index)


class _PositionCounter:
    """Builds `Positions` without ever holding a number for each row and threshold."""

    def __init__(self, rows: int, thresholds: int) -> None:
        self._shape, self._totals = (rows, thresholds + 1), np.zeros(rows)
        self._entries = [np.zeros((3, 0), np.int64)]

    def add(
        self, positions: np.ndarray, levels: np.ndarray, chosen: np.ndarray, among: np.ndarray
    ) -> None:
        self._totals[positions] = among.reshape(len(among), -1).sum(axis=1)
        cells = positions[np.nonzero(chosen)[0]] * self._shape[1] + levels[chosen]
        cells, counts = np.unique(cells, return_counts=True)
        self._entries.append(np.stack([counts, *np.divmod(cells, self._shape[1])]))

    def counts(self) -> Positions:
        counts, rows, levels = np.concatenate(self._entries, axis=1)
        return Positions(sparse.csc_array((counts, (rows, levels)), self._shape), self._totals)


def grid(score: str, draws: int, highest_risk: float) -> np.ndarray:
    """It depends on the model's form alone, and never on the rows.

    Of the thresholds that nothing can exceed it has one, which is the last.
    """
    if score == "vote":  # Halfway between the possible values, where rounding decides nothing.
        halfway = (np.arange(draws) + 0.5) / draws
        return np.append(halfway[halfway < highest_risk], halfway[-1])
    useful = _CONTINUOUS_GRID[highest_risk - 1e-9 > _CONTINUOUS_GRID]
    # The others move to just below the highest risk.
    spare = len(_CONTINUOUS_GRID) - len(useful) - 1
    moved = np.linspace(useful[-1], highest_risk, spare + 2)[1:-1]
    return np.concatenate([useful, moved, [1.0]])


def tally(
    rows: Rows, thresholds: np.ndarray, rule: DecisionRule, run: Callable[[Batch], Iterable[Scored]]
) -> Tally:
    """`run` scores a batch in consecutive pieces."""
    unmasked, labelled, wrong = (
        _PositionCounter(rows.census.rows, len(thresholds)) for _ in range(3)
    )
    whole_rows = True
    for chunk, positions in rows.chunks():
        labels, start = rows.read_labels(chunk.y), 0
        for scored in run(chunk):
            piece = slice(start, start + len(scored.risk))
            start = piece.stop
            whole_rows &= scored.risk.ndim == 1
            levels = np.searchsorted(thresholds, scored.risk)
            unmasked.add(positions[piece], levels, scored.unmasked, scored.unmasked)
            if labels is not None:
                truth = labels[0][piece]
                counted = scored.unmasked & (truth != rule.loss.ignore_label)
                errs = (scored.classes != truth) | ~scored.probabilities.any(axis=-1)
                labelled.add(positions[piece], levels, counted, counted)
                wrong.add(positions[piece], levels, counted & errs, counted)
    return Tally(rows, thresholds, whole_rows, unmasked.counts(), labelled.counts(), wrong.counts())


def for_error(counts: Tally, target: float, budget: Budget) -> Choice:
    """The highest threshold, and so the largest coverage, that certifies `target`."""
    shares, count = divided(budget.left, error=9, rejection=1), len(counts.thresholds)
    search = Search(*Rates.without_pilot(counts.rows), count, counts.errors)
    if not (passed := search.passed(target, shares["error"])):
        best, more = search.lowest_rate(shares["error"]), search.growth(target, shares["error"])
        rows = f"About {math.ceil(more * counts.rows.n):,} would do. " if more else ""
        raise CertificationError(
            f"No threshold certifies an error of {target:g} among accepted inputs. The lowest that "
            f"these {counts.rows.n:,} {counts.rows.unit}s certify is {rounded_up(best)}. {rows}"
            "A higher `error` on the same rows is a second try: pass `attempts=2`."
        )
    # The rejection rate is bounded for every threshold, since the errors pick one.
    index = max(passed)
    rejection_rate = counts.rejection_bound(index, shares["rejection"] / count)
    return Choice(float(counts.thresholds[index]), rejection_rate, target)


def for_rejection_rate(counts: Tally, rate: float, budget: Budget) -> Choice:
    """The lowest threshold that is proved to withhold at most `rate`."""
    if len(counts.thresholds) == 1:
        raise CertificationError(
            "A vote of one draw is always unanimous, so no rule would withhold anything. Raise "
            '`draws`, or use `score="confidence"`.'
        )
    delta = budget.among(thresholds=len(counts.thresholds)).left
    # The risk of a prediction is below 1, so a rule with the last threshold would never abstain.
    for index in range(len(counts.thresholds) - 1):
        if counts.unmasked.rejected_share(index).mean() > 2 * rate:
            continue
        if (bound := counts.rejection_bound(index, delta)) <= rate:
            return Choice(float(counts.thresholds[index]), bound, None)
    highest = len(counts.thresholds) - 2
    if (unsure := counts.unmasked.rejected_share(highest).mean()) > rate:
        raise CertificationError(
            f"The model gives {unsure:.0%} of its predictions a risk above the highest threshold, "
            f"{counts.thresholds[highest]:g}, so no rule withholds only {rate:g} of them. Train it "
            "further, or raise `rejection_rate`."
        )
    raise CertificationError(
        f"These {counts.rows.n:,} {counts.rows.unit}s cannot prove a rejection rate of {rate:g} "
        "for any threshold. Add rows, or raise `rejection_rate`."
    )


@dataclass(frozen=True, kw_only=True)
class Guarantee(evidence.Statement):
    """With probability 1 - `delta`, both bounds hold on new data. Neither is about any one input.

    Attributes:
        rejection_rate: an upper bound on the share of predictions that are withheld.
        error: an upper bound on the error rate among the others, or None without labels.
        delta: the whole probability that either is false.
        method: "markov" for Eq. 4, or "holdout".
        n: the number of independent examples or groups behind it.
        population: the data that the bounds speak of.
        counting: how predictions are counted, where not simply one for each example.
        provisos: the conditions that the statement itself names.
        cautions: signs that it may say less than it seems to.
        omits_common_input: whether a stored `population` leaves out a frequent input.
        only_labelled: whether positions that would carry an ignored label are outside both bounds.
        unit: what `n` counts. Pixels, tokens and a group's rows are averaged within their unit.
        assumptions: what must be true and could not be checked.
    """

    rejection_rate: Annotated[float, msgspec.Meta(gt=0, le=1)]
    error: Probability | None
    counting: list[str] = field(default_factory=list)
    omits_common_input: bool = False
    only_labelled: bool = False

    def __str__(self) -> str:
        sample = f"{self.n:,} {'row' if self.unit == 'example' else self.unit}s"
        claim = (
            f"at most {rounded_up(self.rejection_rate, 100)}% of predictions on "
            f"{evidence.data_in_words(self.population, sample, self.unit)} are withheld"
        )
        if self.error is not None:
            claim += f", and at most {rounded_up(self.error, 100)}% of the others are wrong"
        if self.counting:
            claim += f" ({'; '.join(self.counting)})"
        headline = evidence.whole_sentence(self, claim)
        assumed = (wrapped(text, "  - ") for text in self.assumptions)
        cautions = (wrapped(text, "") for text in self.cautions)
        return "\n".join([printable(headline), *cautions, "", "Assumptions", *assumed])


def counting(model: keras.Model, config: LossConfig, only_labelled: bool) -> list[str]:
    """For `Guarantee`. `only_labelled`: whether the ignored label is outside both bounds."""
    if not config:
        return []
    (scored,), network, found = config, network_of(model), []
    ranks = output_ranks(network)
    if scored.get("threshold", 0.5) != 0.5:
        found.append(f"with classes decided at a threshold of {scored['threshold']}")
    if len(ranks) > 1:
        found.append(f"of the output {scored['output']!r}")
    if not ranks or ranks.get(scored["output"], max(ranks.values())) > 2:
        found.append("as shares of each example's positions, with examples counting equally")
    if (label := scored.get("ignore_label")) is not None:
        where = "for both figures" if only_labelled else "for the errors"
        found.append(f"not counting {label_in_words(label)} {where}")
    return found


def read_certificate(
    model: StochasticModel, certificate: Certificate, rate: float
) -> tuple[float, dict[str, Any]]:
    """The bound for a new draw, and the classifier's options that it speaks for."""
    model, c = require_stochastic(model, "from_certificate"), require_certificate(certificate)
    bounds_new_draws = c.predictor == evidence.GIBBS.name or "risk_bound" in c.terms
    if not bounds_new_draws or c.attack or "class" in c.terms:
        raise CertificationError(
            'Eq. 4 needs a certificate on all classes with `predictor="gibbs"` and no attack. For '
            "a fixed network, use `for_error` or `for_rejection_rate`."
        )
    if problems := verify(c, model).problems:
        raise CertificationError(problems)
    losses, from_logits = recorded_loss(c.loss_config)
    if len(losses) != 1 or c.loss not in (ZeroOne.name, ExpectedError.name):
        raise CertificationError(
            'Eq. 4 needs a certificate on "zero_one" or "expected_error" for one output, and this '
            f"one is on {c.loss!r}."
        )
    bound = c.terms.get("gibbs_bound", c.bound)
    if rate <= bound:
        raise CertificationError(
            f"Eq. 4 cannot promise a rejection rate below the certificate's {bound:.4g}. Raise "
            "`rejection_rate`, or use `for_rejection_rate` with unlabelled rows."
        )
    if c.loss == ExpectedError.name:
        losses = {name: ZeroOne(ignore_label=loss.ignore_label) for name, loss in losses.items()}
    score = "vote" if c.loss == ZeroOne.name else "confidence"
    return bound, {"score": score, "loss": losses, "from_logits": from_logits}


def by_markov(
    model: StochasticModel, certificate: Certificate, bound: float, threshold: float, rate: float
) -> Guarantee:
    ignores = certificate.loss_config[0].get("ignore_label") is not None
    return Guarantee(
        rejection_rate=rate,
        error=derived.selective_error(bound, threshold),
        delta=certificate.delta,
        method=METHOD,
        n=certificate.n,
        population=certificate.population,
        provisos=certificate.provisos,
        cautions=certificate.cautions,
        omits_common_input=evidence.omits_common_input(
            model.record.prior_rows, certificate.leaves_out
        ),
        only_labelled=ignores,
        counting=counting(model, certificate.loss_config, only_labelled=True),
        unit=certificate.unit,
        assumptions=[*certificate.assumptions, _NEW_DRAWS, *([ONLY_LABELLED] if ignores else [])],
    )


@dataclass(frozen=True)
class StoredRule:
    """`seed` is the one that `exact_draw` takes, not the user's."""

    score: str
    draws: int
    threshold: float
    seed: int | None
    loss_config: LossConfig
    model_digest: str
    signature: list[Finite]
    columns: list[str]


def read_content(
    content: dict[str, Any], version: int, path: files.FilePath, model: keras.Model
) -> tuple[StoredRule, Guarantee | None]:
    rule, proved = migrations.rule(content.get("rule"), version), content.get("guarantee")
    stored = files.checked_record(StoredRule, rule, path)
    if version == 1 and isinstance(proved, dict):
        recorded_loss(stored.loss_config)  # Refuses one that is damaged.
        counted = counting(model, stored.loss_config, proved.get("method") == METHOD)
        proved = migrations.guarantee_of_format_1(proved, history_of(model).prior_rows, counted)
    if proved is None:
        return stored, None
    return stored, files.checked_record(Guarantee, proved, path)


def check_made_for(rule: StoredRule, model: keras.Model, digest: str) -> None:
    """`digest` is that of `model`. Format 1 took a plain model's before saving, not after."""
    is_same = rule.model_digest == digest or (
        not isinstance(model, StochasticModel)
        and rule.model_digest == with_preprocessor(weights_digest(model), model)
    )
    if not is_same:
        raise CertificationError(
            "This file was made for other weights than `model` has. Pass the model that it was "
            "made with, or calibrate again."
        )
    if not has_signature(network_of(model), rule.signature):
        raise CertificationError(f"`model` has the right weights in other layers. {SAME_LAYERS}")
