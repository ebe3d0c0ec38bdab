"""What a user asks of a PAC-Bayes certificate, and the theorem that answers it."""

from dataclasses import dataclass, replace
from typing import Any

from keras_pacbayes._support import validate
from keras_pacbayes._support.storage import FilePath, check_folder
from keras_pacbayes._support.text import some
from keras_pacbayes.bounds.pac_bayes import THEOREMS, THEOREMS_AFTER_PREVIOUS, CumulantBound
from keras_pacbayes.bounds.theorem import InconsistentError, Theorem
from keras_pacbayes.certificates.arithmetic import check_arithmetic
from keras_pacbayes.certificates.certificate import Certificate, require_certificate
from keras_pacbayes.certificates.scope import DRAW, GIBBS, MEAN, VOTE
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.forward.attack import PGD, check_attack
from keras_pacbayes.guarantees.measuring import Effort
from keras_pacbayes.guarantees.reading import Declared, Reading
from keras_pacbayes.losses.cumulants import (
    Cumulant,
    EmpiricalInputGradient,
    SecondMoment,
    check_cumulant,
)
from keras_pacbayes.losses.unbounded import Unbounded, require_bounded

PREDICTOR_NAMES = tuple(THEOREMS)
METHOD_NAMES = tuple(THEOREMS[GIBBS.name])
_VOTES = 32


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `certify`, which documents them."""

    delta: float = 0.05
    method: str = "kl"
    loss: Any = "zero_one"
    predictor: str = "gibbs"
    groups: Any = None
    seed: int | None = None
    attempts: int = 1
    duplicates: str | None = None
    from_logits: bool | None = None
    votes: int = _VOTES
    unlabelled: Any = None
    unlabelled_groups: Any = None
    trained_on: Any = None
    held_out: bool = False
    prevalence: str | None = None
    attack: PGD | None = None
    cumulant: Cumulant | None = None
    previous: Certificate | None = None
    passes: int | None = None
    batch_size: int | None = None
    checkpoint: FilePath | None = None
    verbose: bool = True

    @property
    def reading(self) -> Reading:
        return Reading(self.loss, self.duplicates, self.from_logits)

    @property
    def declared(self) -> Declared:
        return Declared(self.trained_on, self.held_out, self.prevalence, self.attempts)

    @property
    def effort(self) -> Effort:
        cumulant, previous = self.cumulant, self.previous
        constants = cumulant and {k: v for k, v in vars(cumulant).items() if not callable(v)}
        proof = (self.method, self.predictor, previous and previous.predictor, constants)
        subject = repr((proof, self.delta, self.attempts))
        sizes = (self.passes, self.batch_size)
        return Effort(self.seed, self.attack, *sizes, self.checkpoint, bool(self.verbose), subject)

    def checked(self) -> "Options":
        """After checking each argument on its own, and with NumPy's numbers as Python's."""
        if self.checkpoint is not None:
            check_folder(self.checkpoint, "checkpoint")
        return replace(
            self,
            delta=validate.fraction("delta", self.delta, 0.05),
            seed=validate.optional_integer("seed", self.seed, minimum=0),
            attempts=validate.integer("attempts", self.attempts),
            votes=validate.integer("votes", self.votes),
            attack=check_attack(self.attack),
            cumulant=check_cumulant(self.cumulant),
            passes=validate.optional_integer("passes", self.passes),
            batch_size=validate.optional_integer("batch_size", self.batch_size),
        )

    def theorem(self) -> Theorem:
        """After all checks that need neither a model nor rows."""
        theorem = self._offered()
        if self.previous is not None:
            self._check_previous(self.previous)
        self._check_cumulant(theorem)
        self._refuse_what_does_not_apply()
        return theorem

    def _offered(self) -> Theorem:
        method = validate.choice("method", self.method, METHOD_NAMES)
        predictor = validate.choice("predictor", self.predictor, PREDICTOR_NAMES)
        offered = THEOREMS if self.previous is None else THEOREMS_AFTER_PREVIOUS
        if method in offered.get(predictor, ()):
            return offered[predictor][method]
        if predictor in offered:
            remedy = f"Use one of the methods {some(list(offered[predictor]))}."
        else:
            remedy = f"Use one of the predictors {some(sorted(offered))}."
        together = "" if self.previous is None else " and `previous`"
        raise ValueError(
            f'`method="{method}"` has no bound for `predictor="{predictor}"`{together}. {remedy}'
        )

    def _check_previous(self, previous: Certificate) -> None:
        try:
            check_arithmetic(require_certificate(previous, "previous"))
        except InconsistentError as error:
            raise CertificationError(
                f"`previous` is inconsistent: {error}. Issue it again."
            ) from None
        if self.delta <= previous.delta:
            raise CertificationError(
                f"`delta={self.delta:g}` is the total, and `previous` has spent {previous.delta:g} "
                "already. Raise `delta`. To leave room for updates, give each stage a share of the "
                "total."
            )

    def _check_cumulant(self, theorem: Theorem) -> None:
        cumulant = self.cumulant
        if not (cumulant and isinstance(theorem, CumulantBound)):
            require_bounded(self.loss)
            if cumulant:
                raise ValueError('`cumulant` needs `method="chernoff"`.')
            return
        if not theorem.is_gibbs:
            return
        has_moment = isinstance(cumulant, SecondMoment) or cumulant.second_moment
        if isinstance(self.loss, Unbounded) and not has_moment:
            raise CertificationError(
                "Rare draws could have any loss, so the Monte Carlo step needs its own assumption. "
                'Give the cumulant a `second_moment=`, or use `predictor="draw"`, which needs none.'
            )
        if isinstance(cumulant, EmpiricalInputGradient) and cumulant.largest is None:
            raise CertificationError(
                "Rare draws could have any gradient, so the Monte Carlo step needs its own "
                'assumption. Give the cumulant `largest=`, or use `predictor="draw"`, which needs '
                "none."
            )

    def _refuse_what_does_not_apply(self) -> None:
        if (self.predictor == MEAN.name) != (self.unlabelled is not None):
            raise ValueError(
                '`predictor="mean"` and `unlabelled=` go together: the mean is compared with draws '
                'on inputs that nothing was trained on. `predictor="draw"` needs none.'
            )
        if self.unlabelled is None and self.unlabelled_groups is not None:
            raise ValueError("`unlabelled_groups` needs `unlabelled`.")
        if self.attack and self.predictor in (MEAN.name, VOTE.name):
            raise ValueError(
                f"An attack on the {self.predictor} depends on the posterior, which no PAC-Bayes "
                'bound allows. Use `predictor="draw"`, or `holdout_bound` with `attack`.'
            )
        if self.votes != _VOTES and self.predictor != VOTE.name:
            raise ValueError('`votes` is for `predictor="vote"`. Leave it out.')
        if self.passes is not None and self.predictor == DRAW.name:
            raise ValueError(
                "One draw meets each row once, so `passes` does not apply. Leave it out."
            )
