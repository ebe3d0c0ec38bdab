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
from keras_pacbayes.bounds import localized
from keras_pacbayes.bounds.classical import MINIMUM_ROWS, Terms
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.data.census import LabelReader
from keras_pacbayes.guarantees.reading import check_from_logits, checked_loss
from keras_pacbayes.losses.base import RowValues
from keras_pacbayes.losses.classification import ZeroOne
from keras_pacbayes.losses.cumulants import Cumulant, EmpiricalInputGradient
from keras_pacbayes.losses.model_loss import ModelLoss, with_class_axis
from keras_pacbayes.losses.resolving import check_loss
from keras_pacbayes.models.converting import adopted
from keras_pacbayes.models.history import require_stochastic, resolved_loss
from keras_pacbayes.models.layers import COMPANIONS, Stochastic
from keras_pacbayes.models.objective import BoundOwner, Draws, ModelObjective
from keras_pacbayes.models.predictors import keras_predictor
from keras_pacbayes.models.record import mean_of
from keras_pacbayes.models.rules import WEIGHTS
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.training import objectives

# The prior's risk is measured on this many rows at the start of training, and then kept.
_PRIOR_RISK_ROWS = 2048

_ATTACHED_BY_COMPILE: Any = object()

# Drawn weights make even a poor fit a little worse or better than chance.
_SHARE_OF_CHANCE = 0.95


@keras.saving.register_keras_serializable("keras_pacbayes")
class PacBayesLoss(ModelObjective):
    """Trains a stochastic model on a PAC-Bayes bound. Its value is an estimate, not a certificate.

    A bounded loss is divided by its largest value, which `unit` holds once training has begun.
    Each batch is cut into shards with their own draws of the weights. Lambda and xi are trained
    with the posterior and saved with the model. Sample weights are normalised within the batch, so
    they reweight the risk and leave the KL's share alone.

    Args:
        model: the result of `make_stochastic`, or a new model built from `kpb.layers`.
        n: the number of independent examples, or groups, that will be certified.
        objective: "localized-phi" (the paper's localized bound in its tighter form), "localized"
            (its Eq. 3 with safeguards), "algorithm1" (its Algorithm 1, which does not restrain the
            KL), "kl", "quadratic", "mcallester", "catoni" or "chernoff".
        shards: draws per batch.
        sampling: with "local", each Gaussian Dense layer that meets an example once draws its
            outputs instead of its weights. That is the fastest, and gives every row its own draw.
            Such a layer adds its mean log ratio to the estimate of Z.
        loss: as for `certify`. A loss without a gradient is replaced by its smooth surrogate.
        from_logits: whether the outputs are logits. By default this is read from the model.
        delta: the failure probability inside the objective.
        alpha: the ratio of the paper's grid for xi.
        zeta: the ratio of the paper's grid for lambda.
        cumulant: for "chernoff", as for `certify`. `L2` and `EmpiricalInputGradient` act as
            regularisers, with the weight that the bound gives them.
        chernoff_lambda: fixes that bound's lambda, which is otherwise optimal at every step.
        kl_weight: multiplies the KL in the objective. Below 1 it trades a looser bound for a lower
            error. `BoundMonitor` and `certify` count the whole KL.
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
        loss: Any = "zero_one",
        from_logits: bool | None = None,
        delta: float = 0.05,
        alpha: float = localized.Grid.alpha,
        zeta: float = localized.Grid.zeta,
        cumulant: Cumulant | None = None,
        chernoff_lambda: float | None = None,
        kl_weight: float = 1.0,
        name: str = "pac_bayes_loss",
    ) -> None:
        super().__init__(name=name, dtype="float32")
        self.n = checks.integer("n", n, minimum=MINIMUM_ROWS)
        self.objective = checks.choice("objective", objective, [*objectives.OBJECTIVES, "chernoff"])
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
        self.kl_weight = checks.positive("kl_weight", kl_weight)
        self.unit = 1.0
        self._classes = 0  # Of the output, where the loss is one error rate.
        self._owner = Untracked([])  # Keras's loading would go round the cycle for ever.
        is_plain = isinstance(model, keras.Model) and not isinstance(model, StochasticModel)
        if is_plain and graph.layers_in(model, Stochastic):
            self.attach(adopted(model))
        elif model is not _ATTACHED_BY_COMPILE:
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

    def attach(self, model: BoundOwner) -> None:
        if any(owner is not model for owner in self._owner.items):
            raise ValueError(
                "This `PacBayesLoss` was made for another model. Create one for each model."
            )
        self._owner = Untracked([model])
        # One needs the log ratios' gradient, and the other the input's gradient for real weights.
        needs_weights = isinstance(self.cumulant, EmpiricalInputGradient)
        is_whole = self.objective == "algorithm1" or needs_weights
        model.set_sampling(WEIGHTS if is_whole else self.sampling, self.shards)

    def label_check(self, sample: Batch) -> LabelReader:
        posterior = keras_predictor(self._attached())
        checked = checked_loss(posterior, self.loss, self.from_logits, sample, soft=True)
        return functools.partial(checked.read_labels, soft=True)

    def review(self) -> None:
        """Warns if the posterior does no better than chance."""
        if not self._classes:
            return
        owner = self._attached()
        error = mean_of("error", owner.bound_state.totals())
        counts = list(owner.record.used_rows.classes.values()) or [1] * self._classes
        chance = 1 - max(counts) / sum(counts)
        if error >= _SHARE_OF_CHANCE * chance > 0:
            warnings.warn(
                f"The posterior has not learnt: its error in the last epoch was {error:.0%}, and "
                f"always predicting the commonest class gives about {chance:.0%}. Scale the inputs "
                "to about [0, 1] and train for longer, without a `prior_scale` and at a learning "
                "rate of at most 0.01. With few rows, learning can cost more KL than it gains: use "
                "a smaller network, `kl_weight=0.1`, or a prior that is learnt, as in "
                "`fit_and_certify`.",
                stacklevel=3,
            )

    def terms(self, risk: Tensor, kl: Tensor) -> Terms:
        return Terms(risk, kl, self.n, self.delta, self._attached().log_priors())

    # Keras's own `__call__` would cast the labels and scale the KL by the sample weights.
    def __call__(self, y_true: Nest, y_pred: Nest, sample_weight: Nest = None) -> Tensor:
        model = self._attached()
        draws = model.draws_for(y_pred)
        if draws is None:
            raise ValueError(
                "`PacBayesLoss` needs outputs from drawn weights. Use `fit` or `evaluate`, or call "
                "`model(x, training=True)` just before it, with the model that it was made for."
            )
        loss = resolved_loss(model, self.loss, self.from_logits)
        shapes = [tuple(leaf.shape) for leaf in keras.tree.flatten(y_pred)]
        self.unit = loss.bind(shapes).unit
        if loss.target().name == ZeroOne.name and len(shapes) == 1:
            self._classes = max(with_class_axis(shapes[0])[-1] or 2, 2)
        rows = _in_range(loss.surrogate(), y_true, y_pred, draws.masks, sample_weight)
        prior_draws = localized.affordable_prior_draws(model.stochastic_size())
        lam, xi = self.grid.at(*draws.positions)
        step = objectives.Step(
            self.terms(_mean(rows), self.kl_weight * draws.kl),
            _shards(rows, draws.log_ratios),
            lam,
            xi,
            self.grid.phi_lambda(lam, xi),
            self.grid,
            self._prior_risk(loss.surrogate(), y_true, draws),
            localized.localization_cap(prior_draws, localized.PARTITION_SHARE * self.delta),
        )
        if draws.is_drawn and backend.can_assign(draws.kl):
            self._tally(step, _in_range(loss.target(), y_true, y_pred, draws.masks))
        if self.objective == "chernoff":
            square = _mean(rows._replace(values=ops.square(rows.values)))
            gradient = functools.partial(_mean_gradient_norm, loss.surrogate(), y_true, draws, rows)
            assumed = (model.distributions, self.cumulant, self.chernoff_lambda)
            value = objectives.chernoff(step.terms, self.unit, square, gradient, *assumed)
            value = objectives.with_followers(value, step)
        else:
            value = objectives.evaluate(self.objective, step)
        # TensorFlow sums the replicas' gradients, and each has counted the whole KL.
        return value / backend.replica_count()

    def call(self, y_true: Nest, y_pred: Nest) -> Tensor:
        return self(y_true, y_pred)

    def get_config(self) -> dict[str, Any]:
        plain = ("name", "n", "objective", "shards", "sampling", "from_logits", "delta")
        return {
            **{key: getattr(self, key) for key in (*plain, "chernoff_lambda", "kl_weight")},
            "loss": keras.saving.serialize_keras_object(self.loss),
            "alpha": self.grid.alpha,
            "zeta": self.grid.zeta,
            "cumulant": keras.saving.serialize_keras_object(self.cumulant),
            "team": next((getattr(owner, "token", None) for owner in self._owner.items), None),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PacBayesLoss":
        config = dict(config)
        for key in ("loss", "cumulant"):
            config[key] = keras.saving.deserialize_keras_object(config.get(key))
        team = config.pop("team", None)
        loss = cls(_ATTACHED_BY_COMPILE, **config)
        if team in COMPANIONS:  # A plain model's `compile` tells its loss nothing.
            loss.attach(COMPANIONS[team])
        return loss

    def _attached(self) -> BoundOwner:
        if not self._owner.items:
            raise ValueError("This `PacBayesLoss` has no model yet. Pass it to `model.compile`.")
        return self._owner.items[0]

    def _prior_risk(self, loss: ModelLoss, y: Nest, draws: Draws) -> Tensor:
        variable = self._attached().bound_state.prior_risk_totals
        known = ops.convert_to_tensor(variable)

        def measure_more() -> Tensor:
            outputs, masks, _ = draws.run_prior()
            rows = _in_range(loss, y, outputs, masks)
            size = ops.cast(ops.shape(rows.values)[0], "float32")
            return known + size * ops.stack([_mean(rows), ops.ones_like(size)])

        wanted = min(self.n, _PRIOR_RISK_ROWS)
        totals = ops.stop_gradient(ops.cond(known[1] < wanted, measure_more, lambda: known))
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
        rows = ops.cast(ops.shape(errors.values)[0], "float32")
        self._attached().bound_state.add_batch(rows, means)


def _in_range(loss: ModelLoss, *arguments: Any) -> RowValues:
    """Keeps a user's loss from breaking the formulas, without changing values in range."""
    rows = loss.rows(*arguments)
    values = ops.where(rows.values > 1, 1.0, rows.values) if loss.is_bounded else rows.values
    return rows._replace(values=ops.where(values < 0, 0.0, values))


def _mean_gradient_norm(loss: ModelLoss, y: Nest, draws: Draws, rows: RowValues) -> Tensor:
    if (run := draws.run_again) is None:
        raise ValueError("A gradient in the input needs a model from `make_stochastic`.")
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
