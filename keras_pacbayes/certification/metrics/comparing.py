"""The baseline that a model is compared with."""

from dataclasses import replace
from typing import NamedTuple

import keras
import numpy as np

from keras_pacbayes.auditing import classes
from keras_pacbayes.auditing.auditor import Audit, Auditor
from keras_pacbayes.auditing.freshness import Declared, Role
from keras_pacbayes.auditing.reading import Reading, open_inputs
from keras_pacbayes.certification.meters import local_meter
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import naming
from keras_pacbayes.losses.binding.decisions import DecisionRule
from keras_pacbayes.losses.binding.model_loss import ModelLoss, with_class_axis
from keras_pacbayes.models.any_model import network_of
from keras_pacbayes.models.artefacts.base import Artefact
from keras_pacbayes.network.outputs import describe_outputs
from keras_pacbayes.predictors.fixed import Mean
from keras_pacbayes.predictors.gibbs import predictor_of
from keras_pacbayes.proofs.metrics.observing import observe
from keras_pacbayes.proofs.options import Options


class Baseline(NamedTuple):
    """What its `predict` computes, on rows that are held out from it."""

    audit: Audit
    loss: ModelLoss
    rule: DecisionRule

    def predictions(self) -> np.ndarray:
        meter = local_meter(self.audit, self.loss, Options(), self.audit.digest)
        return observe(meter, predictor_of(self.audit.model, Mean), self.rule).predicted[0]

    def assumption(self) -> str:
        single = with_class_axis(self.loss.shapes[0])[-1]
        return (
            "The baseline was fixed without these rows too. For it: "
            f"{self.rule.loss.decision_rule(single)}"
        )


def audit_baseline(
    baseline: keras.Model, rows: Rows, loss: ModelLoss, reading: Reading, declared: Declared
) -> Baseline:
    """`rows`, `loss` and `reading` are the model's."""
    rows.census.require_one_order("The two models are compared row by row")
    with naming("baseline"):
        auditor = Auditor(baseline, Role.HELD_OUT, declared._replace(subject="the baseline"))
        own_reading = Reading(
            duplicates=rows.duplicates,
            from_logits=None if _shows_its_outputs(baseline, rows) else reading.from_logits,
            class_names=classes.names_for(baseline, None, reading.class_names or None),
        )
        own_rows, own_loss = auditor.read_labelled(rows.given, own_reading)
        counts = classes.single_label_classes(own_loss), classes.single_label_classes(loss)
        if counts[0] != counts[1]:
            raise ValueError(f"It has {counts[0]} classes, and the model has {counts[1]}.")
        rule = DecisionRule.of(own_loss, "`baseline`")
        if with_class_axis(own_loss.shapes[0])[-1] == 1:
            rule = replace(rule, loss=reading.loss)  # With the model's threshold.
        return Baseline(auditor.check(own_rows, own_loss), own_loss, rule)


def _shows_its_outputs(model: keras.Model, rows: Rows) -> bool:
    """Whether it can be seen to return logits or probabilities, whatever the other model does."""
    if isinstance(model, Artefact):
        return False
    inputs = open_inputs(model, rows.given.x).trial_rows(2).x
    outputs = describe_outputs(network_of(model), inputs)
    return all(output.from_logits is not None for output in outputs)
