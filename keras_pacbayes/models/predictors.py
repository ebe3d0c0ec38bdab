"""Keras models as predictors: a fixed network, one draw, or a posterior."""

import abc
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes._version import __version__
from keras_pacbayes.backend import backend, copying, graph, keras_private
from keras_pacbayes.backend.adapters import base_of, merged_into_base
from keras_pacbayes.backend.attack import Threat, check_attack
from keras_pacbayes.backend.inputs import check_inputs, check_values
from keras_pacbayes.backend.outputs import same_signature, sampled, signature
from keras_pacbayes.backend.reference import Assignments, Usage, trace_usage
from keras_pacbayes.backend.tensors import to_numpy, to_tensors
from keras_pacbayes.certificates import evidence
from keras_pacbayes.certificates.evidence import DRAW, GIBBS, MEAN, PRIOR, VOTE, Evidence, Kind
from keras_pacbayes.certificates.rules import FORECAST_DRAWS
from keras_pacbayes.certificates.verification import OTHER_KIND, Verification
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.data.census import Census
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees.predictor import (
    Effort,
    History,
    Identity,
    Outputs,
    Predictor,
    Review,
    Role,
    Route,
    Run,
    noise_for,
)
from keras_pacbayes.losses.model_loss import ModelLoss, as_output
from keras_pacbayes.losses.resolving import loss_config
from keras_pacbayes.models import likelihoods, plain, prior_checks, running_checks
from keras_pacbayes.models.declarations import REMEDY, check_preprocessor, reject_unadapted
from keras_pacbayes.models.digests import certified_digest, saved_digest, weights_digest
from keras_pacbayes.models.history import (
    digest_of,
    form_of,
    history_of,
    loss_for_shapes,
    network_of,
    outputs_of,
)
from keras_pacbayes.models.meters import KerasMeter
from keras_pacbayes.models.runner import Evaluator, Runner
from keras_pacbayes.models.scheduling import Scheduler
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import as_stochastic

_BITS = 52

_SAME_PREPROCESSOR = "The Task's preprocessor has the recorded digest."
_SAME_WEIGHTS = "The model's weights have the recorded digest."
_OTHER_WEIGHTS = "The model is not the one that was certified: its weights have another digest."


class ExactDraw(NamedTuple):
    """Values for `model.centres()`, and log posterior - log prior before they were rounded."""

    values: list[np.ndarray]
    log_ratio: float


def exact_draw(model: StochasticModel, seed: int, number: int = 0) -> ExactDraw:
    """Draw `number` of the sequence that `seed` stands for. Stored files rely on this sequence."""
    # NumPy promises never to change a bit generator's stream, unlike that of its samplers.
    bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(number,)))

    def uniform(shape: tuple[int, ...]) -> np.ndarray:
        raw = bits.random_raw(math.prod(shape)) >> np.uint64(64 - _BITS)
        return ((raw + 0.5) * 2.0**-_BITS).reshape(shape)

    draws = [each.exact_sample(uniform) for each in model.distributions]
    values = [value for weights, _ in draws for value in weights]
    return ExactDraw(values, math.fsum(log_ratio for _, log_ratio in draws))


def keras_predictor(model: keras.Model) -> "KerasPredictor":
    model = as_stochastic(model)
    return Posterior(model) if isinstance(model, StochasticModel) else Fixed(model)


class KerasPredictor(Predictor):
    """A network, and the values that some of its variables take.

    Attributes:
        model: the user's, stochastic or plain.
        network: the one that runs.
    """

    network: keras.Model
    variables: Sequence[keras.Variable]

    def __init__(self, model: keras.Model, kind: Kind) -> None:
        graph.reject_torch_modules(model)
        self.model, self.kind = model, kind
        self._usages: dict[str, Usage] = {}

    @abc.abstractmethod
    def draw(self, noise: np.random.Generator) -> list[Tensor]:
        """Values for `variables`."""

    @abc.abstractmethod
    def signature(self) -> list[float]:
        """A few outputs, which identify the layers."""

    def digests(self) -> dict[str, str]:
        """Those of a fixed network, as a result records them."""
        return {}

    def has_signature(self, recorded: list[float]) -> bool:
        return same_signature(self.network, self.signature(), recorded)

    def probing_weights(self) -> Assignments:
        """Weights to try the network with: a branch that starts at zero hides what it does."""
        return list(zip(self.variables, self.draw(np.random.default_rng(0)), strict=True))

    def evaluator(self, threat: Threat | None = None) -> Evaluator:
        """Each of its calls takes the values of a draw."""
        return Evaluator(Runner(self.network), given=self.variables, threat=threat)

    def usage(self, x: Nest) -> Usage:
        shapes = repr([leaf.shape[1:] for leaf in keras.tree.flatten(x)])
        if shapes not in self._usages:
            self._usages[shapes] = trace_usage(network_of(self.model), x)
        return self._usages[shapes]

    @cached_property
    def form(self) -> InputForm:
        return form_of(self.model)

    @cached_property
    def history(self) -> History:
        return history_of(self.model)

    @cached_property
    def digest(self) -> str:
        return digest_of(self.model)

    def trial(self, x: Nest, argument: str = "x") -> Outputs:
        return Outputs(*to_numpy(check_inputs(network_of(self.model), x, argument)[:2]))

    def resolve(self, loss: Any, from_logits: bool | None, x: Nest, tried: Outputs) -> ModelLoss:
        shapes = [leaf.shape for leaf in keras.tree.flatten(tried.values)]
        return loss_for_shapes(self.model, loss, from_logits, x, shapes)

    def returns_logits(self, x: Nest) -> bool | None:
        self.trial(x)
        outputs = outputs_of(self.model, x) or ()
        if any(
            each.from_logits is None or (each.from_logits and each.other_loss) for each in outputs
        ):
            return None
        return any(each.from_logits for each in outputs)

    def check_ready(self) -> None:
        check_preprocessor(network_of(self.model))
        reject_unadapted(network_of(self.model))
        if any(isinstance(p.layer, StochasticModel) for p in graph.layers_of(self.model)[1:]):
            raise CertificationError(
                "`model` wraps a stochastic model. Pass that itself, with its record."
            )

    def check_values(self, rows: Batch, first_row: int) -> None:
        check_values(network_of(self.model), rows, first_row)

    def review(
        self, rows: Rows | None, loss: ModelLoss | None, role: Role, has_trained_on: bool
    ) -> Review:
        """What shows when the model runs on some of the rows, or else on made-up inputs."""
        return running_checks.review(self.model, self.probing_weights(), rows, loss, self.usage)

    def meter(self, rows: Rows, loss: ModelLoss, effort: Effort) -> KerasMeter:
        if attack := check_attack(effort.attack):
            running_checks.reject_attack(rows.source)
        noise = noise_for(self, rows, effort.seed)
        usage, threat = self.usage(rows.probe.x), Threat(attack, loss) if attack else None
        return KerasMeter(self, rows, loss, effort, noise, usage, Scheduler(noise), threat)

    def identity(self, rows: Rows) -> Identity:
        network, digests, dtypes = network_of(self.model), self.digests(), []
        if preprocessor := certified_digest(network):
            digests["preprocessor"] = preprocessor
        if keras_private.graph_inputs(base_of(network)) is None:
            tensors = keras.tree.flatten(to_tensors(rows.probe.x))
            dtypes = [keras.backend.standardize_dtype(tensor.dtype) for tensor in tensors]
        versions = {"keras": keras.__version__, "backend": keras.backend.backend()}
        return Identity(digests, self.signature(), dtypes, versions)

    def check_identity(self, result: Evidence, found: Verification) -> Predictor:
        if result.predictor not in evidence.IN_KERAS:
            found.problems.append(OTHER_KIND)
            return self
        problem = plain.preprocessor_problem(result, self.model)
        if "preprocessor" in result.digests:
            found.note(not problem, _SAME_PREPROCESSOR, problem or "")
        elif problem:
            found.cautions.append(problem)
        inside = plain.check_last_step(result, self.model, found)
        measured = self if inside is self.model else Fixed(inside, wrapper=self.model)
        if not (found and measured._check_weights(result, found)):
            return measured
        if result.signature:
            covered = measured.of_kind(evidence.IN_KERAS[result.predictor], result.digests)
            found.note(
                covered.has_signature(result.signature),
                "On made-up inputs the model gives the recorded outputs.",
                "The model has the certified weights, but its layers compute something else.",
            )
        else:
            found.not_checked.append(
                "The model's layers: the certificate records no trial outputs."
            )
        return measured

    def of_kind(self, kind: Kind, digests: Mapping[str, str] | None = None) -> "KerasPredictor":
        return self

    @abc.abstractmethod
    def _check_weights(self, result: Evidence, found: Verification) -> bool: ...


class Fixed(KerasPredictor):
    """One network: a plain model, or a stochastic one with `values` for its `centres()`.

    Adapters are merged, as they are when exported.

    Attributes:
        wrapper: the user's model, where this is the network inside what `export` made.
    """

    def __init__(
        self,
        model: keras.Model,
        kind: Kind = evidence.NETWORK,
        values: Sequence[Tensor] | None = None,
        wrapper: keras.Model | None = None,
    ) -> None:
        super().__init__(model, kind)
        self.network, self.wrapper = model, wrapper
        self.weights: Assignments = ()
        if values is not None:
            weights = list(zip(model.centres(), values, strict=True))
            self.network, self.weights = merged_into_base(model.network, weights)
        self.variables = [variable for variable, _ in self.weights]
        self.values = [value for _, value in self.weights]

    def digests(self) -> dict[str, str]:
        found = {"network": weights_digest(self.network, self.weights)}
        if copying.unsaved_weights(self.network):
            found["saved_network"] = saved_digest(self.network, self.weights)
        return found

    def signature(self) -> list[float]:
        return signature(self.network, self.weights)

    def draw(self, noise: np.random.Generator) -> list[Tensor]:
        return self.values

    def runner(self) -> Run:
        evaluator, values = self.evaluator(), backend.resident(self.values)
        return lambda batch, noise: evaluator(batch, noise, values())

    def check_on_rows(self, result: Evidence, rows: Rows, found: Verification) -> None:
        if self.wrapper is None:
            return
        parts = plain.altering_parts(result, self.model)
        if not plain.finishes_alike(self.wrapper, self.model, parts, rows.probe.x):
            found.problems.append("On these rows the model differs from the network inside it.")

    def _check_weights(self, result: Evidence, found: Verification) -> bool:
        other = _OTHER_WEIGHTS
        if "network" not in result.digests:
            other = (
                f"The predictor {result.predictor!r} needs the stochastic model, and this is plain."
            )
        if result.kl is not None or "log_ratio" in result.terms:
            found.not_checked.append("The KL or the log ratio: they need the stochastic model.")
        return found.note(plain.has_certified_weights(self.model, result), _SAME_WEIGHTS, other)


class OneDraw(Fixed):
    """The draw that `seed`, in hexadecimal, stands for."""

    def __init__(self, model: StochasticModel, seed: str) -> None:
        if not re.fullmatch("[0-9a-fA-F]+", seed):
            raise ValueError("The certificate has no valid `draw_seed`. Issue it again.")
        self.seed, self.exact = seed, exact_draw(model, int(seed, 16))
        super().__init__(model, DRAW, self.exact.values)

    def digests(self) -> dict[str, str]:
        return {**super().digests(), "draw_seed": self.seed}

    def complexity(self) -> tuple[float | None, dict[str, float]]:
        return None, {"log_priors": self.model.log_priors(), "log_ratio": self.exact.log_ratio}


class Posterior(KerasPredictor):
    """A stochastic model, with new draws of its weights for each prediction."""

    model: StochasticModel

    def __init__(self, model: StochasticModel, kind: Kind = GIBBS) -> None:
        super().__init__(model, kind)
        self.network, self.variables = model.network, model.centres()

    def of_kind(self, kind: Kind, digests: Mapping[str, str] | None = None) -> KerasPredictor:
        if kind.is_random:
            return self if kind is self.kind else Posterior(self.model, kind)
        if kind is DRAW:
            return OneDraw(self.model, (digests or {}).get("draw_seed", ""))
        values = self.model.means() if kind is MEAN else [each.value for each in self.variables]
        return Fixed(self.model, kind, [*map(ops.stop_gradient, values)])

    def route(self, kind: Kind | None) -> Route:
        """By a hold-out bound wherever there is one, since that is the tighter."""
        kind = kind or evidence.KINDS.get(self.history.certified_as, GIBBS)
        if kind is PRIOR:
            return Route(kind, Role.HELD_FROM_PRIOR, True)
        if self.history.is_at_its_prior and kind is not VOTE:
            return Route(kind, Role.PAC_BAYES, True)
        return (
            Route(kind, Role.HELD_OUT, True) if kind is MEAN else Route(kind, Role.PAC_BAYES, False)
        )

    def signature(self) -> list[float]:
        return self.of_kind(PRIOR).signature()

    def draw(self, noise: np.random.Generator) -> list[Tensor]:
        samples = [each.sample(backend.new_key(noise), 1)[0] for each in self.model.distributions]
        return [ops.stop_gradient(stacked[0]) for weights in samples for stacked in weights]

    def complexity(self) -> tuple[float | None, dict[str, float]]:
        return self.model.kl(), {"log_priors": self.model.log_priors()}

    def forecaster(self) -> Callable[[Batch], np.ndarray] | None:
        """From a few fixed draws, which are the same on every back end."""
        if (name := self.model.record.facts.outputs) not in ("normal", "student_t", "poisson"):
            return None
        likelihood, evaluator = likelihoods.resolve(name), self.evaluator()
        draws = [exact_draw(self.model, 0, number).values for number in range(FORECAST_DRAWS)]

        def forecast(batch: Batch) -> np.ndarray:
            noise = np.random.default_rng(0)
            outputs = [keras.tree.flatten(evaluator(batch, noise, each).values) for each in draws]
            law = likelihood.distribution(as_output(np.concatenate([o[0] for o in outputs]), True))
            means, variances = (
                np.asarray(moment, np.float64).reshape(len(draws), batch.size)
                for moment in (law.mean(), law.variance())
            )
            spread = np.sqrt(variances.mean(axis=0) + means.var(axis=0))
            return np.stack([means.mean(axis=0), spread], axis=1)

        return forecast

    def note_use(self, census: Census) -> None:
        record = self.model.record
        record.used_rows = record.used_rows.merged(Footprint.of(census))

    def review(
        self, rows: Rows | None, loss: ModelLoss | None, role: Role, has_trained_on: bool
    ) -> Review:
        problems, checks = prior_checks.problems_for(self.model, role, has_trained_on), []
        found = super().review(rows, loss, role, has_trained_on)
        problems += found.problems
        if role is not Role.HELD_OUT:
            fixed = "The network's" if self.history.is_one_network else "The prior and all frozen"
            checks.append(f"{fixed} weights and statistics are as at conversion.")
        if rows and loss and self.history.source == "untrained":
            usage = self.usage(rows.probe.x)
            if prior_checks.knows_the_labels(self.model, rows.probes[0], loss, usage):
                problems.append(
                    '`prior_source="untrained"` was declared, but the prior predicts these labels '
                    f"far better than the same weights shuffled. {REMEDY}"
                )
        if self.history.source == "untrained":
            checks.append("The prior network shows no sign of training.")
        return found._replace(problems=problems, checks=[*checks, *found.checks])

    def meter(self, rows: Rows, loss: ModelLoss, effort: Effort) -> KerasMeter:
        meter = super().meter(rows, loss, effort)
        return meter if effort.subject is None else replace(meter, scheduler=self._shared(meter))

    def _shared(self, meter: KerasMeter) -> Scheduler:
        """It shares the work out between devices, processes and interrupted runs."""
        effort, loss = meter.effort, meter.loss
        software = (__version__, keras.backend.backend())
        score = (loss.name, loss_config(loss), str(effort.attack))
        subject = repr((software, self.digest, score, effort.subject))
        scheduler = Scheduler(
            meter.noise, effort.verbose, backend.team_of(self.model), subject=subject
        )
        if effort.checkpoint is None:
            return scheduler
        if not loss_config(loss):
            raise CertificationError(
                "`checkpoint` needs a bounded loss from `kpb.losses`: a change to any other "
                "between two runs could go unnoticed. Leave `checkpoint` out."
            )
        noise = np.random.default_rng(0)
        outputs = self.evaluator()(meter.rows.probe, noise, self.draw(noise)).values
        trial = tuple(value for leaf in keras.tree.flatten(outputs) for value in sampled(leaf, 512))
        return replace(scheduler, checkpoint=Path(effort.checkpoint), trial=trial)

    def _check_weights(self, result: Evidence, found: Verification) -> bool:
        digests = result.digests
        if "model" in digests:
            if not found.note(self.digest == digests["model"], _SAME_WEIGHTS, _OTHER_WEIGHTS):
                return False
            found.problems += prior_checks.weight_problems(self.model)
        covered = self.of_kind(evidence.IN_KERAS[result.predictor], digests)
        if "network" in digests:
            matches = covered.digests().get("network") == digests["network"]
            found.note(matches, f"Its {result.predictor} has the recorded digest.", _OTHER_WEIGHTS)

        def compare(name: str, recorded: float, computed: float) -> None:
            found.note(
                math.isclose(recorded, computed, rel_tol=1e-8, abs_tol=1e-8),
                f"The model gives {name} as recorded.",
                f"The certificate records {name} as {recorded:.8g}; the model gives "
                f"{computed:.8g}.",
            )

        if result.kl is not None:
            compare("the KL", result.kl, self.model.kl())
        if "log_priors" in result.terms:
            price = self.model.log_priors()
            compare("the price of choosing the prior", result.terms["log_priors"], price)
        if isinstance(covered, OneDraw):
            compare("the draw's log ratio", result.terms["log_ratio"], covered.exact.log_ratio)
        return bool(found)
