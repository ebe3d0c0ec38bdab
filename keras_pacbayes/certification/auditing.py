"""Every check that software can make of what a certificate assumes."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_pacbayes import _backend, _graph
from keras_pacbayes._text import some
from keras_pacbayes._typing import Nest
from keras_pacbayes.bounds.classical import MINIMUM_ROWS
from keras_pacbayes.certification.behaviour import behaviour_problems
from keras_pacbayes.certification.sample import Sample, read_sample
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.layers.sharding import Assignments, run_with
from keras_pacbayes.models import training_signs
from keras_pacbayes.models.adapted import Adapted
from keras_pacbayes.models.conversion import non_finite_weights
from keras_pacbayes.models.inference import Outputs, probing_draw, slices
from keras_pacbayes.models.outputs import made_up_inputs
from keras_pacbayes.models.record import frozen_digests
from keras_pacbayes.models.stochastic_model import StochasticModel, require_stochastic
from keras_pacbayes.models.usage import Usage, trace_usage

# A network declared untrained may not beat this many shuffled copies of itself by such margins.
_SHUFFLED_COPIES = 24
_SUSPICIOUS_LEAD = 0.15
_SUSPICIOUS_DEVIATIONS = 5
_COMPARED_ROWS = 128


def audit(
    model: StochasticModel,
    x: Any = None,
    y: Any = None,
    *,
    loss: Any = "zero_one",
    groups: Any = None,
    duplicates: str = "copies",
    from_logits: bool | None = None,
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
    if x is not None:
        audited(model, lambda: read_sample(model, x, y, groups, duplicates, loss, from_logits))
    elif problems := weight_problems(model) + _probed_without_data(model):
        raise CertificationError(problems)


def audited(model: StochasticModel, read: Callable[[], Sample]) -> tuple[Sample, Usage]:
    """The rows to certify and how the model runs on them, if nothing stands in the way."""
    problems = weight_problems(model)
    try:
        sample = read()
    except CertificationError as error:
        raise CertificationError(
            [*problems, *_probed_without_data(model), *error.problems]
        ) from None
    usage = trace_usage(model.network, sample.first_rows.x)
    problems += _probed(model, sample.first_rows.x, usage)
    problems += prior_overlap(model, sample)
    if sample.n < MINIMUM_ROWS:
        problems.append(
            f"The {sample.census.rows:,} rows count as {sample.n} independent {sample.unit}s, and "
            f"the bound is proved from {MINIMUM_ROWS} on. Add data. If identical inputs are "
            'independent examples, pass `duplicates="natural"`.'
        )
    if model.record.facts.source == "untrained" and _knows_the_labels(model, sample, usage):
        problems.append(
            '`prior_source="untrained"` was declared, but the prior predicts these labels far '
            f"better than the same weights shuffled. {training_signs.REMEDY}"
        )
    if problems:
        raise CertificationError(problems)
    return sample, usage


def prior_overlap(model: StochasticModel, sample: Sample) -> list[str]:
    seen = model.record.prior_rows
    problems = seen.problems(
        sample.census,
        sample.duplicates,
        seen_by="the prior saw",
        remedy="Certify only the second part of `split`, and train the prior only on the first.",
    )
    # `fit` records no groups. A user who declared none at all is told so by the certificate.
    lost_groups = len(seen.ungrouped) and (len(seen.groups) or model.record.facts.parent)
    if sample.census.groups is not None and lost_groups:
        problems.append(
            f"{len(seen.ungrouped):,} of the inputs that the prior saw have no group id, so a "
            "shared group could not be detected. Pass them as `prior_data=(x, y, groups)`."
        )
    return problems


def weight_problems(model: StochasticModel) -> list[str]:
    problems = []
    live = set(map(id, model.live_statistics()))
    training_norms = [
        part.path
        for part, weights in _graph.weights_of(model.network)
        if any(id(weight) in live for weight in weights)
    ]
    if training_norms:
        problems.append(
            f"With `train_batch_norm=True`, the statistics of {some(training_norms)} are fitted "
            "to the bound's rows, which the KL does not pay for. Learn them on a prior split and "
            "leave the option off, or use GroupNormalization."
        )
    if broken := _non_finite(model):
        problems.append(
            f"There are NaN or infinite weights in {some(broken)}. Train again with a lower "
            "learning rate, or load an earlier checkpoint."
        )
    now, then = frozen_digests(model.network, model.distributions), model.record.facts.digests
    changed = [
        path
        for position, (path, digest) in enumerate(now)
        if [digest] != then[position : position + 1]
        and path.rpartition("/")[0] not in training_norms
    ]
    if changed or len(now) != len(then):
        problems.append(
            f"{some(changed or [model.network.name])} changed after `make_stochastic`. The prior "
            "and all frozen weights and statistics must stay as they were, or they could learn "
            "the bound's rows unpaid. Make them stochastic with `layers=`, or finish training "
            "them on the prior's rows and then convert again."
        )
    return problems


def _non_finite(model: StochasticModel) -> list[str]:
    posteriors = [each.layer_path for each in model.distributions if non_finite_weights(each)]
    return [*non_finite_weights(model.network), *posteriors]


def _probed(model: StochasticModel, inputs: Nest, usage: Usage) -> list[str]:
    problems = behaviour_problems(model.network, probing_draw(model), inputs, usage)
    if isinstance(model.network, Adapted):
        problems += model.network.merging_problems(usage.shared)
    return problems


def _probed_without_data(model: StochasticModel) -> list[str]:
    inputs = made_up_inputs(model.network)
    return [] if inputs is None else _probed(model, inputs, trace_usage(model.network, inputs))


def _knows_the_labels(model: StochasticModel, sample: Sample, usage: Usage) -> bool:
    """Catches trained weights that were copied into a new network, where no other trace is left."""
    rows = sample.source.first_rows(_COMPARED_ROWS)
    matrices = [weight for weight in model.centres() if len(weight.shape) > 1]
    generator = np.random.default_rng(0)

    def risk(weights: Assignments) -> float:
        total = 0.0
        for batch in slices(rows, usage.batch_size):
            result = run_with(model.network, weights, _backend.to_tensors(batch.x))
            total += sample.losses(batch, Outputs(*_backend.to_numpy(result[:2]))).sum()
        return total / rows.size

    def shuffled(weight: keras.Variable) -> np.ndarray:
        values = generator.permutation(weight.numpy().ravel()).reshape(weight.shape)
        return values * generator.choice(np.array([-1, 1], values.dtype), values.shape)

    own, others = risk([]), []
    for _ in range(_SHUFFLED_COPIES):
        others.append(risk([(weight, shuffled(weight)) for weight in matrices]))
        if others[-1] < own + _SUSPICIOUS_LEAD:
            return False
    return bool(np.mean(others) - own > _SUSPICIOUS_DEVIATIONS * np.std(others))
