"""What a user asks of a certificate."""

from dataclasses import dataclass, replace
from typing import Any

from keras_pacbayes._support import validate
from keras_pacbayes._support.storage import FilePath, check_folder
from keras_pacbayes.auditing.auditor import Audit
from keras_pacbayes.auditing.freshness import Declared
from keras_pacbayes.auditing.reading import Reading
from keras_pacbayes.forward.attack import PGD, check_attack
from keras_pacbayes.losses.cumulants import Cumulant, check_cumulant
from keras_pacbayes.proofs.claim import Claim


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
    votes: int = 32
    unlabelled: Any = None
    unlabelled_groups: Any = None
    trained_on: Any = None
    held_out: bool = False
    prevalence: str | None = None
    attack: PGD | None = None
    cumulant: Cumulant | None = None
    previous: Claim | None = None
    passes: int | None = None
    batch_size: int | None = None
    checkpoint: FilePath | None = None
    verbose: bool = True

    @property
    def reading(self) -> Reading:
        return Reading(self.loss, self.duplicates, self.from_logits)

    @property
    def declared(self) -> Declared:
        return Declared(self.trained_on, self.held_out, self.prevalence)

    def after(self, audit: Audit) -> "Options":
        """With the attempts that the model was already picked from."""
        return replace(self, attempts=self.attempts * audit.attempts)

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
