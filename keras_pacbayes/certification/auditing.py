"""The one audit behind every guarantee: all that software can check of what it assumes."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import keras

from keras_pacbayes._typing import Nest
from keras_pacbayes.bounds.classical import MINIMUM_ROWS
from keras_pacbayes.certification import freshness, weight_checks
from keras_pacbayes.certification.behaviour import behaviour_problems
from keras_pacbayes.certification.deployed import deployment_problems
from keras_pacbayes.certification.freshness import Role, Seen
from keras_pacbayes.certification.padding_checks import PaddingFindings, check_padding
from keras_pacbayes.certification.rows import Rows
from keras_pacbayes.certification.sample import Sample, read_sample
from keras_pacbayes.certification.scope import Scope, label_cautions, scope_of
from keras_pacbayes.data.census import Census
from keras_pacbayes.data.prior_data import read_declared
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.layers.sharding import Assignments
from keras_pacbayes.models.adapted import Adapted, base_of
from keras_pacbayes.models.conversion import reject_preprocessor
from keras_pacbayes.models.inference import probing_draw
from keras_pacbayes.models.outputs import made_up_inputs
from keras_pacbayes.models.stochastic_model import (
    StochasticModel,
    form_of,
    network_of,
    record_of,
    require_stochastic,
)
from keras_pacbayes.models.usage import Usage, trace_usage

AnyRows = TypeVar("AnyRows", bound=Rows)


@dataclass(frozen=True)
class Audit:
    """What an audit that found no problem hands on.

    Attributes:
        usage: how the network runs on the rows.
        scope: which data a bound on them speaks of.
        candidates: the number of priors that the model may have been picked from.
        checks: what was checked, in words.
    """

    usage: Usage
    scope: Scope
    candidates: int
    checks: list[str]


def audit(
    model: StochasticModel,
    x: Any = None,
    y: Any = None,
    *,
    loss: Any = "zero_one",
    groups: Any = None,
    duplicates: str = "copies",
    from_logits: bool | None = None,
    trained_on: Any = None,
) -> None:
    """Runs the checks of `certify` without computing a bound, so that they can precede training.

    Without `x`, the model is checked on made-up inputs and the rows are not checked. The arguments
    are those of `certify`.

    Raises:
        CertificationError: listing every problem found.

    Example:

    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    >>> audit(kpb.make_stochastic(net, prior_source="untrained"))
    """
    model = require_stochastic(model, "audit")

    def read() -> Sample:
        return read_sample(model, x, y, groups, duplicates, loss, from_logits)

    if x is not None:
        audited(model, read, Role.PAC_BAYES, trained_on)
        return
    reject_preprocessor(base_of(model.network))
    if problems := weight_checks.weight_problems(model) + _probed_without_data(model):
        raise CertificationError(problems)


def audited(
    model: keras.Model,
    read: Callable[[], AnyRows],
    role: Role,
    trained_on: Any = None,
    certified: Census | None = None,
) -> tuple[AnyRows, Audit]:
    """Reads rows for a guarantee about `model`, or lists all that stands in its way.

    Args:
        read: gives the rows. Its own refusals are listed with the others.
        trained_on: as for `holdout_bound`.
        certified: other rows that the same call certifies on.
    """
    network, is_declared = network_of(model), trained_on is not None
    reject_preprocessor(base_of(network))
    problems = _weight_problems(model, role, is_declared)
    try:
        rows = read()
    except CertificationError as error:
        problems += [*_probed_without_data(model), *error.problems]
        raise CertificationError(problems) from None

    usage, draw = trace_usage(network, rows.probe.x), _draw(model)
    behaviour = _behaviour_problems(model, draw, rows.probe.x, usage)
    # Only a function of the row alone can be compared between two runs.
    is_comparable = not (behaviour or usage.written)
    padding = check_padding(network, draw, rows) if is_comparable else PaddingFindings()
    problems += [*behaviour, *padding.problems]
    if is_comparable:
        problems += deployment_problems(model, draw, rows.probe.x)

    declared = read_declared(trained_on, form_of(model), "trained_on") if is_declared else []
    seen = freshness.seen_rows(model, role, declared, certified)
    for each in seen:
        problems += each.problems(rows.census, rows.duplicates)
    problems += freshness.record_problems(model, role, rows.census, is_declared)
    if role is Role.PAC_BAYES:
        problems += too_few_problems(rows)
    if isinstance(model, StochasticModel) and isinstance(rows, Sample):
        problems += weight_checks.untrained_problems(model, rows, usage)
    if problems:
        raise CertificationError(list(dict.fromkeys(problems)))

    scope, shifts = scope_of(rows, seen, role), label_cautions(rows, seen)
    for caution in shifts:
        warnings.warn(caution, stacklevel=3)
    scope = replace(
        scope, provisos=(*scope.provisos, *padding.provisos), cautions=(*shifts, *scope.cautions)
    )
    record = record_of(model)
    found = Audit(
        usage, scope, record.facts.candidates if record else 1, _checks(model, role, seen)
    )
    return replace(rows, once_weight=scope.once_weight), found


def too_few_problems(rows: Rows) -> list[str]:
    if rows.n >= MINIMUM_ROWS:
        return []
    return [
        f"The {rows.census.rows:,} rows count as {rows.n} independent {rows.unit}s, and the bound "
        f"is proved from {MINIMUM_ROWS} on. Add data. If identical inputs are independent "
        'examples, pass `duplicates="natural"`.'
    ]


def _weight_problems(model: keras.Model, role: Role, is_declared: bool) -> list[str]:
    if not isinstance(model, StochasticModel):
        return []
    if role is not Role.HELD_OUT:
        return weight_checks.weight_problems(model)
    problems = weight_checks.non_finite_problems(model)
    if not is_declared and weight_checks.changed_parts(model):
        problems.append(
            "A frozen weight or the prior changed after `make_stochastic`, on rows that were not "
            "recorded. Pass them as `trained_on=`, to show that these are fresh."
        )
    return problems


def _draw(model: keras.Model) -> Assignments:
    return probing_draw(model) if isinstance(model, StochasticModel) else []


def _behaviour_problems(
    model: keras.Model, draw: Assignments, inputs: Nest, usage: Usage
) -> list[str]:
    network = network_of(model)
    problems = behaviour_problems(network, draw, inputs, usage)
    if isinstance(network, Adapted):
        problems += network.merging_problems(usage.shared)
    return problems


def _probed_without_data(model: keras.Model) -> list[str]:
    network = network_of(model)
    if (inputs := made_up_inputs(network)) is None:
        return []
    return _behaviour_problems(model, _draw(model), inputs, trace_usage(network, inputs))


def _checks(model: keras.Model, role: Role, seen: Sequence[Seen]) -> list[str]:
    checks = [
        f"The rows were compared with the {each.rows.rows:,} that {each.by}, and no leak was "
        "detected."
        for each in seen
    ]
    if isinstance(model, StochasticModel) and role is not Role.HELD_OUT:
        checks.append("The prior and all frozen weights and statistics are as at conversion.")
    if isinstance(model, StochasticModel) and model.record.facts.source == "untrained":
        checks.append("The prior network shows no sign of training.")
    return [
        *checks,
        "The rows are one finite set, the same on every pass, with valid labels and no blanks that "
        "the model leaves unfilled.",
        "On rows from across the data, no output depended on batch mates, earlier rows or unseeded "
        "noise, and none differed from that of `predict`.",
    ]
