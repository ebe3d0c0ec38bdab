"""The rows that a bound is computed on, counted and with their loss."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from keras_pacbayes import _arguments
from keras_pacbayes._typing import Nest
from keras_pacbayes.certification.rows import TRIAL_ROWS, Rows
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.data.census import DUPLICATES, take_census
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.data.sources import Filtered, Source, open_source
from keras_pacbayes.losses.decisions import DecisionRule
from keras_pacbayes.losses.resolving import check_loss, is_custom
from keras_pacbayes.models.attack import PGD, Threat, check_attack
from keras_pacbayes.models.inference import Outputs
from keras_pacbayes.models.inputs import check_values, without_blanks
from keras_pacbayes.models.stochastic_model import form_of, network_of
from keras_pacbayes.training.loss_setup import CheckedLoss, check_from_logits, checked_loss
from keras_pacbayes.training.pac_bayes_loss import PacBayesLoss


@dataclass(frozen=True)
class Sample(Rows):
    """With a `threat`, the loss is that on inputs attacked through the very weights in use."""

    loss: CheckedLoss
    threat: Threat | None = None

    def read_labels(self, batch: Batch) -> Nest:
        return self.loss.read_labels(batch)

    def scores_every_position(self, output: int) -> bool:
        parts = self.loss.loss.parts()
        return any(part.position == output and part.loss.ignore_label is None for part in parts)

    def attacked_classes(self, rows: Batch) -> np.ndarray | None:
        return self.read_labels(rows)[0] if self.threat else None

    def of_class(self, label: int) -> "Sample | None":
        """The rows with one true class, if there are any."""

        def keep(rows: Batch) -> np.ndarray:
            return self.read_labels(rows)[0] == label

        kept = np.zeros(self.census.rows, bool)
        for chunk, positions in self.chunks():
            kept[positions] = keep(chunk)
        if not kept.any():
            return None
        return replace(self, source=Filtered(self.source, keep), census=self.census.subset(kept))

    def losses(self, rows: Batch, outputs: Outputs) -> np.ndarray:
        return self.loss.loss.measure(rows.y, outputs.values, outputs.masks)


def read_sample(
    model: keras.Model,
    x: Any,
    y: Any,
    groups: Any,
    duplicates: str,
    loss: Any,
    from_logits: bool | None,
    attack: PGD | None = None,
    form: InputForm | None = None,
) -> Sample:
    attack = check_attack(attack)
    _arguments.choice("duplicates", duplicates, DUPLICATES)
    source, checked = open_labelled(model, x, y, loss, from_logits, form)
    threat = Threat(attack, DecisionRule.of(checked.loss, "`attack`")) if attack else None
    check = functools.partial(check_values, network_of(model))
    census = take_census(source, groups, checked.read_labels, check)
    sample = Sample(source, census, duplicates, checked, threat)
    if is_custom(loss):  # Only distinct rows show whether it reads the rest of its batch.
        checked_loss(model, loss, from_logits, sample.probe)
    return sample


def open_labelled(
    model: keras.Model,
    x: Any,
    y: Any,
    loss: Any,
    from_logits: bool | None,
    form: InputForm | None = None,
) -> tuple[Source, CheckedLoss]:
    """The data, and the loss after a trial on a few rows. `form` replaces the model's own."""
    check_loss(loss)
    from_logits = declared_from_logits(model, from_logits)
    source = open_source(x, y, form or form_of(model))
    trial = without_blanks(source.trial_rows(TRIAL_ROWS))
    return source, checked_loss(model, loss, from_logits, trial)


def declared_from_logits(model: keras.Model, from_logits: bool | None) -> bool | None:
    """The argument, or else what the model was compiled with."""
    compiled = getattr(model, "loss", None)
    if check_from_logits(from_logits) is None and isinstance(compiled, PacBayesLoss):
        return compiled.from_logits
    return from_logits
