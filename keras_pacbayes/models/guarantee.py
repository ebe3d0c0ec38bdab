"""What is proved about a rule for abstaining, and how the two are stored."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import keras
import msgspec

from keras_pacbayes import _files as files
from keras_pacbayes._files import Finite, Probability
from keras_pacbayes._text import printable, rounded_up, wrapped
from keras_pacbayes.backend.outputs import SAME_LAYERS, has_signature, output_ranks
from keras_pacbayes.bounds import derived
from keras_pacbayes.certificates import migrations, statement
from keras_pacbayes.certificates.certificate import Certificate, require_certificate
from keras_pacbayes.certificates.evidence import Statement
from keras_pacbayes.certificates.migrations import ONLY_LABELLED
from keras_pacbayes.certificates.scope import GIBBS, omits_common_input
from keras_pacbayes.data.classes import label_in_words
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees.verifying import verify
from keras_pacbayes.losses import ExpectedError, ZeroOne
from keras_pacbayes.losses.resolving import LossConfig, recorded_loss
from keras_pacbayes.models.digests import weights_digest, with_preprocessor
from keras_pacbayes.models.history import history_of, network_of, require_stochastic
from keras_pacbayes.models.stochastic_model import StochasticModel

METHOD = "markov"

_NEW_DRAWS = "Both bounds average over new draws. They do not cover one frozen set of draws."


@dataclass(frozen=True, kw_only=True)
class Guarantee(Statement):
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
            f"{statement.data_in_words(self.population, sample, self.unit)} are withheld"
        )
        if self.error is not None:
            claim += f", and at most {rounded_up(self.error, 100)}% of the others are wrong"
        if self.counting:
            claim += f" ({'; '.join(self.counting)})"
        headline = statement.whole(self, claim)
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
    bounds_new_draws = c.predictor == GIBBS.name or "risk_bound" in c.terms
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
        omits_common_input=omits_common_input(model.record.prior_rows, certificate.leaves_out),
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
