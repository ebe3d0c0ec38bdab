"""`PacBayesLoss`, which measures a batch and hands it to one of the objectives."""

import functools
import warnings
from typing import Any

import keras
from keras import ops

from keras_pacbayes import _checks as checks
from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import backend, graph
from keras_pacbayes.backend.attack import squared_gradient_norms
from keras_pacbayes.backend.keras_private import Untracked
from keras_pacbayes.backend.reference import shard_membership
from keras_pacbayes.backend.tensors import to_tensors
from keras_pacbayes.bounds import localized
from keras_pacbayes.bounds.classical import MINIMUM_ROWS, Terms
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.data.census import LabelReader
from keras_pacbayes.guarantees.reading import bound_loss, check_from_logits, checked_loss
from keras_pacbayes.losses.base import RowValues
from keras_pacbayes.losses.classification import ClassLoss, MultiLabelError, ZeroOne
from keras_pacbayes.losses.cumulants import Cumulant, EmpiricalInputGradient
from keras_pacbayes.losses.model_loss import ModelLoss, with_class_axis
from keras_pacbayes.losses.regression import RegressionLoss
from keras_pacbayes.losses.resolving import BY_NAME, check_loss
from keras_pacbayes.models import likelihoods, pacing
from keras_pacbayes.models.converting import adopted
from keras_pacbayes.models.history import resolved_loss
from keras_pacbayes.models.layers import Stochastic
from keras_pacbayes.models.objective import Draws, ModelObjective
from keras_pacbayes.models.predictors import keras_predictor
from keras_pacbayes.models.record import POINTS, TOTALS, mean_of
from keras_pacbayes.models.rules import WEIGHTS
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import require_stochastic
from keras_pacbayes.training import objectives, stalling

# The prior's risk is estimated on this many rows at the start of training, and then kept.
_PRIOR_RISK_ROWS = 2048

_ATTACHED_BY_COMPILE: Any = object()

# Stands for a likelihood that was a lambda, which a file cannot hold safely.
_NOT_STORED = "not stored"

# Drawn weights make even a poor fit a little worse or better than chance.
_SHARE_OF_CHANCE = 0.95


@keras.saving.register_keras_serializable("keras_pacbayes")
class PacBayesLoss(ModelObjective):
    """Trains a stochastic model on a PAC-Bayes bound or the ELBO. Its value is no certificate.

    A bounded loss is divided by its largest value, which `unit` holds once training has begun.
    Each batch is cut into shards with their own draws of the weights. Lambda and xi are trained
    with the posterior and saved with the model. Sample weights are normalised within the batch, so
    they reweight the risk and leave the KL's share alone.

    Args:
        model: the result of `make_stochastic`, or a new model built from `kpb.layers`.
        n: the number of independent examples, or groups, that will be certified.
        objective: "localized-phi" (the paper's localized bound in its tighter form), "localized"
            (its Eq. 3 with safeguards), "algorithm1" (its Algorithm 1, which does not restrain the
            KL), "kl", "quadratic", "mcallester", "catoni", "chernoff", or "elbo": the mean negative
            log likelihood plus KL / n, as in variational inference.
        shards: draws per batch.
        sampling: with "local", each Gaussian Dense layer that meets an example once draws its
            outputs instead of its weights. That is the fastest, and gives every row its own draw.
            Such a layer adds its mean log ratio to the estimate of Z.
        likelihood: for "elbo", what the outputs mean. "normal" and "student_t" take a mean and a
            scale for each target, "poisson" a log rate, and "bernoulli" and "categorical" logits or
            probabilities. On TensorFlow it may be a function from outputs to a TFP distribution.
        loss: as for `certify`. A loss without a gradient is replaced by its smooth surrogate.
        from_logits: whether the outputs are logits. By default this is read from the model.
        delta: the failure probability inside the objective.
        alpha: the ratio of the paper's grid for xi.
        zeta: the ratio of the paper's grid for lambda.
        cumulant: for "chernoff", as for `certify`. `L2` and `EmpiricalInputGradient` act as
            regularisers, with the weight that the bound gives them.
        chernoff_lambda: fixes that bound's lambda, which is otherwise optimal at every step.
        kl_weight: multiplies the KL in the objective. By default it counts whole, but a model with
            new layers heeds it less at first, so that it learns. `BoundMonitor` and `certify`
            always count the whole KL.
        name: Keras's name for the loss.

    Example:

    >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    >>> model = kpb.make_stochastic(net, prior_source="untrained")
    >>> model.compile(optimizer="adam", loss=PacBayesLoss(model, n=1000))
    """

    def __init__(
        self,
        model: keras.Model,
        n: int,
        objective: str = "localized-phi",
        shards: int = 4,
        *,
        sampling: str = "shards",
        likelihood: Any = None,
        loss: Any = "zero_one",
        from_logits: bool | None = None,
        delta: float = 0.05,
        alpha: float = localized.Grid.alpha,
        zeta: float = localized.Grid.zeta,
        cumulant: Cumulant | None = None,
        chernoff_lambda: float | None = None,
        kl_weight: float | None = None,
        name: str = "pac_bayes_loss",
    ) -> None:
        super().__init__(name=name, dtype="float32")
        self.n = checks.integer("n", n, minimum=MINIMUM_ROWS)
        self.objective = checks.choice("objective", objective, objectives.NAMES)
        self.shards = checks.integer("shards", shards)
        self.sampling = checks.choice("sampling", sampling, ("shards", "local"))
        self.from_logits = check_from_logits(from_logits)
        self.delta = checks.fraction("delta", delta, 0.05)
        for argument, ratio in (("alpha", alpha), ("zeta", zeta)):
            if checks.fraction(argument, ratio, 0.9) < 0.5:
                raise ValueError(f"`{argument}` must be at least 0.5. Received: {argument}={ratio}")
        self.grid = localized.Grid(self.n, float(alpha), float(zeta))
        check_loss(loss)
        self.loss = loss
        self.cumulant, self.chernoff_lambda = objectives.checked_settings(
            objective, loss, cumulant, chernoff_lambda
        )
        self.likelihood = _checked_likelihood(objective, likelihood, loss)
        self.kl_weight = None if kl_weight is None else checks.positive("kl_weight", kl_weight)
        self.unit = 1.0
        self._classes = 0  # Of the output, where the loss is one error rate.
        self._sample = Untracked([None])  # Some inputs of the last fit.
        self._owner = Untracked([])  # Keras's loading would go round the cycle for ever.
        is_plain = isinstance(model, keras.Model) and not isinstance(model, StochasticModel)
        if is_plain and graph.layers_in(model, Stochastic):
            model = adopted(model)
        if model is not _ATTACHED_BY_COMPILE:
            self.attach(require_stochastic(model, "PacBayesLoss"))

    @property
    def lam(self) -> float:
        """The current lambda."""
        lam, xi = self._attached().bound_state.exact_lambda_and_xi(self.grid)
        return self.grid.phi_lambda(lam, xi) if self.objective == objectives.PHI else lam

    @property
    def xi(self) -> float:
        """The current xi."""
        return self._attached().bound_state.exact_lambda_and_xi(self.grid)[1]

    def attach(self, model: StochasticModel) -> None:
        if any(owner is not model for owner in self._owner.items):
            raise ValueError(
                "This `PacBayesLoss` was made for another model. Create one for each model."
            )
        self._owner = Untracked([model])
        # One needs the log ratios' gradient, and the other the input's gradient for real weights.
        needs_weights = isinstance(self.cumulant, EmpiricalInputGradient)
        is_whole = self.objective == "algorithm1" or needs_weights
        model.sampling, model.shards = WEIGHTS if is_whole else self.sampling, self.shards
        if self.likelihood is not None and not any(e.has_moved for e in model.distributions):
            for each in model.distributions:
                if each.gain > 1 and not each.inherits:
                    each.start_narrow()

    def label_check(self, sample: Batch) -> LabelReader:
        self._sample, posterior = Untracked([sample.x]), keras_predictor(self._attached())
        if self.likelihood is None:
            checked = checked_loss(posterior, self.loss, self.from_logits, sample, soft=True)
        else:
            checked, tried = bound_loss(posterior, self._scoring(), self.from_logits, sample.x)
            checked.read_labels(sample.y, soft=True)
            checked.rows(to_tensors(sample.y), to_tensors(tried.values), {})
        meaning = self.meaning_of_outputs
        self._attached().record.facts.outputs = meaning if isinstance(meaning, str) else ""
        return functools.partial(checked.read_labels, soft=True)

    def review(self, fit: dict[str, Any], optimizer: keras.Optimizer) -> None:
        """Warns if the posterior does no better than chance."""
        model = self._attached()
        error = mean_of("error", model.bound_state.totals()) * self.unit
        if self._classes:
            counts = list(model.record.used_rows.classes.values()) or [1] * self._classes
            chance = 1 - max(counts) / sum(counts)
            rival = (
                f"{error:.0%}, and always predicting the commonest class gives about {chance:.0%}"
            )
        else:
            chance = error / max(1 - float(pacing.skill(model.bound_state.recent_losses)), 1e-9)
            rival = f"{error:.3g}, and with the labels shuffled it is about {chance:.3g}"
        if error >= _SHARE_OF_CHANCE * chance > 0:
            cause = stalling.cause(model, self._sample.items[0], fit, optimizer, self.kl_weight)
            warnings.warn(
                f"The posterior has not learnt: its error in the last epoch was {rival}. {cause}",
                stacklevel=3,
            )

    @property
    def meaning_of_outputs(self) -> Any:
        if self.likelihood is not None:
            return self.likelihood
        known = self._attached().record.facts.outputs
        kind = BY_NAME.get(str(self.loss), type(self.loss))
        if issubclass(kind, RegressionLoss):
            return known if known in ("normal", "student_t") else POINTS
        if issubclass(kind, MultiLabelError):
            return "bernoulli"
        return "categorical" if issubclass(kind, ClassLoss) else known

    @property
    def tallies_errors(self) -> bool:
        """The ELBO has an error rate only for one class a row."""
        return self.likelihood in (None, "categorical") or bool(self._classes)

    def terms(self, risk: Tensor, kl: Tensor) -> Terms:
        return Terms(risk, kl, self.n, self.delta, self._attached().log_priors())

    # Keras's own `__call__` would cast the labels and scale the KL by the sample weights.
    def __call__(self, y_true: Nest, y_pred: Nest, sample_weight: Nest = None) -> Tensor:
        model = self._attached()
        if (draws := model.handoff.draws) is None:
            raise ValueError(
                "`PacBayesLoss` needs outputs from drawn weights. Use `fit` or `evaluate`, or call "
                "`model(x, training=True)` just before it, with the model that it was made for."
            )
        loss = resolved_loss(model, self._scoring(), self.from_logits)
        shapes = [with_class_axis(tuple(leaf.shape)) for leaf in keras.tree.flatten(y_pred)]
        self.unit = loss.bind(shapes).unit
        is_one_class = self.likelihood == "categorical" or loss.target().name == ZeroOne.name
        is_one_class |= self.likelihood == "bernoulli" and shapes[0][-1] == 1
        if is_one_class and len(shapes) == 1:
            self._classes = max(shapes[0][-1] or 2, 2)
        objective = self._bound if self.likelihood is None else self._elbo
        # TensorFlow sums the replicas' gradients, and each has counted the whole KL.
        return objective(loss, y_true, y_pred, sample_weight, draws) / backend.replica_count()

    def call(self, y_true: Nest, y_pred: Nest) -> Tensor:
        return self(y_true, y_pred)

    def get_config(self) -> dict[str, Any]:
        name = getattr(self.likelihood, "__qualname__", "<object>")  # As in "<lambda>".
        is_lambda = callable(self.likelihood) and "<" in name
        plain = ("name", "n", "objective", "shards", "sampling", "from_logits", "delta")
        return {
            **{key: getattr(self, key) for key in (*plain, "chernoff_lambda", "kl_weight")},
            "loss": keras.saving.serialize_keras_object(self.loss),
            "alpha": self.grid.alpha,
            "zeta": self.grid.zeta,
            "cumulant": keras.saving.serialize_keras_object(self.cumulant),
            "likelihood": keras.saving.serialize_keras_object(
                _NOT_STORED if is_lambda else self.likelihood
            ),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PacBayesLoss":
        config = dict(config)
        for key in ("loss", "cumulant", "likelihood"):
            config[key] = keras.saving.deserialize_keras_object(config.get(key))
        config.pop("team", None)  # Format 2 found its model by this.
        return cls(_ATTACHED_BY_COMPILE, **config)

    def _attached(self) -> StochasticModel:
        if not self._owner.items:
            raise ValueError("This `PacBayesLoss` has no model yet. Pass it to `model.compile`.")
        return self._owner.items[0]

    def _scoring(self) -> Any:
        if self.likelihood == _NOT_STORED:
            raise ValueError(
                "The likelihood was a lambda or a local function, which a file does not hold. "
                "Compile the model again, with a `PacBayesLoss` that has it."
            )
        return self.loss if self.likelihood is None else likelihoods.resolve(self.likelihood)

    def _bound(
        self, loss: ModelLoss, y: Nest, outputs: Nest, weights: Nest, draws: Draws
    ) -> Tensor:
        model = self._attached()
        rows = _in_range(loss.surrogate(), y, outputs, draws.masks, weights)
        errors = _in_range(loss.target(), y, outputs, draws.masks)
        kl, guard = (self.kl_weight or 1.0) * draws.kl, 0.0
        if self.kl_weight is None and model.has_new_layers:
            blind = _in_range(loss.target(), _rolled(y), outputs, draws.masks)
            kl = _with_gradient_of(kl, self._price(errors, blind, draws) * kl)
            # Past one nat a row a bound is flat, and nothing else would bring the KL back.
            guard = _with_gradient_of(0.0, ops.relu(draws.kl / self.n - 1))
        prior_draws = localized.affordable_prior_draws(model.stochastic_size())
        lam, xi = self.grid.at(*draws.positions)
        step = objectives.Step(
            self.terms(risk := _mean(rows), kl),
            _shards(rows, draws.log_ratios),
            lam,
            xi,
            self.grid.phi_lambda(lam, xi),
            self.grid,
            self._prior_risk(risk, _size(rows), draws),
            localized.localization_cap(prior_draws, localized.PARTITION_SHARE * self.delta),
        )
        if backend.can_assign(draws.kl):
            self._tally(step, errors)
        if self.objective == "algorithm1":
            return objectives.evaluate(self.objective, step)
        if self.objective != "chernoff":
            return objectives.evaluate(self.objective, step) + guard
        square = _mean(rows._replace(values=ops.square(rows.values)))
        gradient = functools.partial(_mean_gradient_norm, loss.surrogate(), y, draws, rows)
        assumed = (model.distributions, self.cumulant, self.chernoff_lambda)
        value = objectives.chernoff(step.terms, self.unit, square, gradient, *assumed)
        return objectives.with_followers(value, step)

    def _elbo(self, loss: ModelLoss, y: Nest, outputs: Nest, weights: Nest, draws: Draws) -> Tensor:
        model, rows = self._attached(), loss.rows(y, outputs, draws.masks, weights)
        nll = len(loss.parts()) * _mean(rows)  # `rows` averages the outputs.
        if backend.can_assign(draws.kl):
            means = dict.fromkeys(TOTALS, ops.zeros_like(nll)) | {"risk": nll}
            if self.tallies_errors:
                errors = resolved_loss(model, "zero_one", self.from_logits)
                means["error"] = _mean(errors.rows(y, outputs, draws.masks))
            model.bound_state.add_batch(_size(rows), means)
        kl = (self.kl_weight or 1.0) * draws.kl
        if self.kl_weight is None and model.has_new_layers:
            remaining = backend.read(model.bound_state.remaining)[0]
            kl = _with_gradient_of(kl, pacing.warm_up(remaining) * kl)
        # Without a gradient for lambda and xi, Keras would warn that a loss is missing.
        value = nll + kl / self.n + 0 * sum(draws.positions)
        return _with_gradient_of(value, pacing.damping(ops.stop_gradient(nll)) * value)

    def _price(self, errors: RowValues, blind: RowValues, draws: Draws) -> Tensor:
        """By the skill on earlier batches, to which this one is then added."""
        variable, size = self._attached().bound_state.recent_losses, _size(errors)
        earlier = backend.read(variable)
        price = ops.stop_gradient(pacing.kl_price(earlier, draws.kl / self.n))
        if draws.training and backend.can_assign(draws.kl):
            # One row has no other whose label it could take.
            losses = (size - 1) * ops.stop_gradient(ops.stack([_mean(errors), _mean(blind)]))
            variable.assign(earlier * ops.exp(-size / pacing.SKILL_ROWS) + losses)
        return price

    def _prior_risk(self, risk: Tensor, size: Tensor, draws: Draws) -> Tensor:
        """The posterior's stands in for it, from the first rows, when the two are still alike."""
        variable = self._attached().bound_state.prior_risk_totals
        known = backend.read(variable)
        size = size * ops.cast(known[1] < min(self.n, _PRIOR_RISK_ROWS), "float32")
        totals = known + ops.stack([size * ops.stop_gradient(risk), size])
        if draws.training and backend.can_assign(totals):
            variable.assign(totals)
        return totals[0] / totals[1]

    def _tally(self, step: objectives.Step, errors: RowValues) -> None:
        step, tilt = step.with_fixed_posterior(), step.xi * step.lam
        means = {
            "risk": step.terms.risk,
            "error": _mean(errors),
            "log_partition": objectives.safeguarded_log_partition(step, step.lam),
            "algorithm1": objectives.algorithm1(step),
            "effective_sample_size": localized.effective_sample_size(step.shards, tilt, ops),
        }
        self._attached().bound_state.add_batch(_size(errors), means)


def _checked_likelihood(objective: str, likelihood: Any, loss: Any) -> Any:
    if (objective == "elbo") != (likelihood is not None):
        raise ValueError(
            '`objective="elbo"` and `likelihood` go together. The likelihood is one of '
            f"{', '.join(likelihoods.BY_NAME)}, or a function from outputs to a TFP distribution."
        )
    if likelihood is not None and loss != "zero_one":
        raise ValueError("The ELBO trains on its `likelihood`. Give `loss` to `certify` instead.")
    if likelihood not in (None, _NOT_STORED):
        likelihoods.resolve(likelihood)
    return likelihood


def _with_gradient_of(value: Tensor, other: Tensor) -> Tensor:
    return ops.stop_gradient(ops.convert_to_tensor(value)) + (other - ops.stop_gradient(other))


def _rolled(y: Nest) -> Nest:
    """Each row gets the label of the one before."""
    return keras.tree.map_structure(lambda a: None if a is None else ops.roll(a, 1, axis=0), y)


def _size(rows: RowValues) -> Tensor:
    return ops.cast(ops.shape(rows.values)[0], "float32")


def _in_range(loss: ModelLoss, *arguments: Any) -> RowValues:
    """Keeps a user's loss from breaking the formulas, without changing values in range."""
    rows = loss.rows(*arguments)
    values = ops.where(rows.values > 1, 1.0, rows.values) if loss.is_bounded else rows.values
    return rows._replace(values=ops.where(values < 0, 0.0, values))


def _mean_gradient_norm(loss: ModelLoss, y: Nest, draws: Draws, rows: RowValues) -> Tensor:
    run = draws.run_again
    norms = squared_gradient_norms(lambda x: loss.rows(y, *run(x)[:2]).values, draws.inputs)
    return _mean(rows._replace(values=norms))


def _ratio(total: Tensor, weight: Tensor) -> Tensor:
    return total / ops.where(weight > 0, weight, 1.0)


def _mean(rows: RowValues) -> Tensor:
    return _ratio(ops.sum(rows.values * rows.weights), ops.sum(rows.weights))


def _shards(rows: RowValues, log_ratios: Tensor) -> localized.Shards:
    membership = shard_membership(ops.shape(rows.values)[0], log_ratios.shape[0])
    weights = membership * rows.weights[:, None]
    sizes = ops.sum(weights, axis=0)
    risks = _ratio(ops.sum(weights * rows.values[:, None], axis=0), sizes)
    # A batch with no weight at all still needs some shard to stand for it.
    return localized.Shards(risks, log_ratios, ops.logical_or(sizes > 0, ops.sum(sizes) <= 0))
