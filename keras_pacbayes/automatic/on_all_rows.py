"""Training on every labelled row, and transferring a hold-out bound to the result."""

from dataclasses import replace

import keras

from keras_pacbayes.automatic.recipe import Recipe
from keras_pacbayes.automatic.shares import FEWEST_TO_SPLIT
from keras_pacbayes.bounds.budget import divided
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.reading.sources import Given
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.splitting import SplitRule
from keras_pacbayes.guarantees import transferring
from keras_pacbayes.guarantees.auditing import Audit, audit_unlabelled
from keras_pacbayes.guarantees.reading import Declared, Reading
from keras_pacbayes.losses.binding.loss_record import loss_config
from keras_pacbayes.models.exported import note_export
from keras_pacbayes.models.exporting import export
from keras_pacbayes.models.options import Options
from keras_pacbayes.models.record import Record
from keras_pacbayes.models.stochastic_model import StochasticModel


def check_early(audit: Audit, unlabelled: Given, rule: SplitRule) -> None:
    """`audit` is of all labelled rows, and of the model before it has trained."""
    rows, loss = audit.rows, audit.loss
    assert loss is not None
    if not rule.prior_fraction:
        raise ValueError(f"`unlabelled` needs at least {FEWEST_TO_SPLIT} labelled rows to split.")
    transferring.transferable_loss(loss_config(loss))
    transferring.check_groups(rows.unit == "group", unlabelled.groups, "unlabelled_groups")
    reading = Reading(duplicates=rows.duplicates)
    fresh = audit_unlabelled(audit.predictor, unlabelled, reading, Declared(), rows.census)
    fresh.rows.census.require_one_order("The two models are compared row by row")


def first_options(options: Options) -> Options:
    """Labelled rows are the scarce ones, so their bound gets most of delta."""
    return replace(options, delta=divided(options.delta, labelled=0.8, unlabelled=0.2)["labelled"])


def retrained(
    recipe: Recipe,
    first: StochasticModel,
    certificate: Certificate,
    rows: Rows,
    unlabelled: Given,
    options: Options,
    epochs: int | None,
) -> tuple[keras.Model, Certificate]:
    """It goes on from the first model's weights, which keeps the two close."""
    network = recipe.retrained(rows, epochs, first.network)
    record = Record()
    earlier = recipe.converted.record
    record.prior_rows = Footprint.of(rows.census).merged(earlier.prior_rows, other_rows=True)
    record.facts.candidates, record.facts.source = earlier.facts.candidates, recipe.prior_source
    record.facts.adapted_elsewhere = recipe.adapted_elsewhere
    record.facts.class_names = first.record.facts.class_names
    note_export(network, record)
    transferred = transferring.transfer(
        certificate,
        first,
        network,
        unlabelled.x,
        options.delta,
        groups=unlabelled.groups,
        from_logits=options.from_logits,
    )
    record.facts.attempts = first.record.facts.attempts
    return export(network, transferred), transferred
