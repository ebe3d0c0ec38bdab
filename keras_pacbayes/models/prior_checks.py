"""Whether a stochastic model's prior is what it was declared to be, and has stayed so."""

import keras
import numpy as np

from keras_pacbayes._text import some
from keras_pacbayes.backend import graph
from keras_pacbayes.backend.outputs import has_signature
from keras_pacbayes.backend.reference import Assignments, Usage, run_with
from keras_pacbayes.backend.tensors import to_numpy, to_tensors
from keras_pacbayes.data.arrays import Batch, joined
from keras_pacbayes.data.splitting import private_generator
from keras_pacbayes.guarantees.predictor import Outputs, Role
from keras_pacbayes.losses.model_loss import ModelLoss
from keras_pacbayes.models.declarations import non_finite_weights
from keras_pacbayes.models.digests import frozen_digests, preprocessor_digest
from keras_pacbayes.models.stochastic_model import StochasticModel

# A network declared untrained may not beat this many shuffled copies of itself by such margins.
_SHUFFLED_COPIES = 24
_SUSPICIOUS_LEAD = 0.15
_SUSPICIOUS_DEVIATIONS = 5
_MISMATCHINGS = 8


def problems_for(model: StochasticModel, role: Role, has_trained_on: bool) -> list[str]:
    """Those that need no rows."""
    problems = []
    if not model.record.facts.preprocessor and preprocessor_digest(model.network):
        problems.append(
            "The Task has a preprocessor that the stochastic model does not run: it was attached "
            "after conversion, or the model is from release 0.1. Set the Task's `preprocessor` to "
            "None, or convert again."
        )
    if role is not Role.HELD_OUT:
        return problems + weight_problems(model)
    problems += _non_finite_problems(model)
    if not has_trained_on and _changed_parts(model):
        problems.append(
            "A frozen weight or the prior changed after `make_stochastic`, on rows that were not "
            "recorded. Pass them as `trained_on=`, to show that these are fresh."
        )
    return problems


def weight_problems(model: StochasticModel) -> list[str]:
    """All that would void a bound which rests on the prior."""
    problems = []
    if training_norms := _training_norms(model):
        problems.append(
            f"With `train_batch_norm=True`, the statistics of {some(training_norms)} are fitted "
            "to the bound's rows, which the KL does not pay for. Learn them on a prior split and "
            "leave the option off, or use GroupNormalization."
        )
    problems += _non_finite_problems(model)
    if model.record.facts.preprocessor not in ("", preprocessor_digest(model.network)):
        problems.append(
            "The Task's preprocessor is not the one that it was converted with, and could have "
            "been chosen on the bound's rows. Restore its settings and vocabulary, or convert "
            "again."
        )
    if changed := _changed_parts(model):
        problems.append(
            f"{some(changed)} changed after `make_stochastic`. The prior and all frozen weights "
            "and statistics must stay as they were, or they could learn the bound's rows unpaid. "
            "Make them stochastic with `layers=`, or finish training them on the prior's rows and "
            "then convert again."
        )
    elif not (problems or has_signature(model.network, model.record.facts.signature)):
        problems.append(
            f"{model.network.name!r} has the weights that it was converted with, but computes "
            "something else: a layer was added, or a global or an attribute that one reads has "
            "changed. It could hold what was learnt from the bound's rows. Restore it, or convert "
            "again."
        )
    return problems


def knows_the_labels(model: StochasticModel, rows: Batch, loss: ModelLoss, usage: Usage) -> bool:
    """Catches trained weights that were copied into a new network, where no other trace is left."""
    matrices = [weight for weight in model.centres() if len(weight.shape) > 1]
    generator = private_generator("shuffled weights")

    def outputs_with(weights: Assignments) -> Outputs:
        inputs = (to_tensors(batch.x) for batch in rows.slices(usage.batch_size))
        results = (run_with(model.network, weights, each)[:2] for each in inputs)
        return Outputs(*joined([Batch(*to_numpy(result)) for result in results]))

    def shuffled(weight: keras.Variable) -> np.ndarray:
        values = generator.permutation(weight.numpy().ravel()).reshape(weight.shape)
        return values * generator.choice(np.array([-1, 1], values.dtype), values.shape)

    outputs = outputs_with([])
    own, others = loss.measure(rows.y, *outputs).mean(), []
    for _ in range(_SHUFFLED_COPIES):
        weights = [(weight, shuffled(weight)) for weight in matrices]
        others.append(loss.measure(rows.y, *outputs_with(weights)).mean())
        if others[-1] < own + _SUSPICIOUS_LEAD:
            return False
    if np.mean(others) - own <= _SUSPICIOUS_DEVIATIONS * np.std(others):
        return False
    # A random network may happen to favour the commonest class, but then it fits any row's label.
    mismatched = (rows.take(generator.permutation(rows.size)).y for _ in range(_MISMATCHINGS))
    blind = np.mean([loss.measure(y, *outputs, allow_unscored=True).mean() for y in mismatched])
    return bool(blind > own + _SUSPICIOUS_LEAD)


def _non_finite_problems(model: StochasticModel) -> list[str]:
    posteriors = [each.layer_path for each in model.distributions if non_finite_weights(each)]
    if broken := [*non_finite_weights(model.network), *posteriors]:
        return [
            f"There are NaN or infinite weights in {some(broken)}. Train again with a lower "
            "learning rate, or load an earlier checkpoint."
        ]
    return []


def _changed_parts(model: StochasticModel) -> list[str]:
    """The paths of what differs from the record, but for statistics that were meant to train."""
    now, then = frozen_digests(model.network, model.distributions), model.record.facts.digests
    training_norms = _training_norms(model)
    changed = [
        path
        for position, (path, digest) in enumerate(now)
        if [digest] != then[position : position + 1]
        and path.rpartition("/")[0] not in training_norms
    ]
    return [model.network.name] if len(now) != len(then) and not changed else changed


def _training_norms(model: StochasticModel) -> list[str]:
    live = set(map(id, model.live_statistics()))
    return [
        part.path
        for part, weights in graph.weights_of(model.network)
        if any(id(weight) in live for weight in weights)
    ]
