"""What a stochastic model and its loss say to each other."""

import abc
import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras_pacbayes._backend import bases
from keras_pacbayes._support.aliases import Nest, Tensor
from keras_pacbayes.data.census import LabelReader
from keras_pacbayes.data.reading.arrays import Batch
from keras_pacbayes.models.bound_state import BoundState
from keras_pacbayes.models.record import Record
from keras_pacbayes.network.reference import Result
from keras_pacbayes.weights.distribution import WeightDistribution


class Draws(NamedTuple):
    """What the loss needs from the forward pass besides the outputs.

    Attributes:
        log_ratios: log prior - log posterior for each shard's draw.
        positions: those of lambda and xi. On JAX only the forward pass may see their variables.
        masks: the outputs' Keras masks by flat position.
        run_prior: runs the same batch with draws from the prior.
        inputs: the batch.
        run_again: runs other inputs with the same draws.
        is_drawn: False where the outputs are those of the posterior mean.
    """

    log_ratios: Tensor
    kl: Tensor
    positions: list[Tensor]
    masks: dict[int, Tensor]
    training: bool
    run_prior: Callable[[], Result]
    inputs: Nest = None
    run_again: Callable[[Nest], Result] | None = None
    is_drawn: bool = True


class Handoff(threading.local):
    """Carries tensors within one trace. A variable would drop their gradients.

    Each TensorFlow replica is traced in its own thread.
    """

    draws: Draws | None = None
    evaluating = False


class BoundOwner:
    """What `PacBayesLoss` trains: a `StochasticModel`, or a plain model's `Companion`."""

    distributions: Sequence[WeightDistribution]
    bound_state: BoundState
    record: Record

    def kl(self) -> float:
        """KL(posterior || prior) in nats, summed in float64 over distinct weights."""
        return math.fsum(each.exact_kl() for each in self.distributions)

    def log_priors(self) -> float:
        """Log of the number of priors that this one may have been picked from."""
        grids = (each.prior_count for each in self.distributions)
        return math.log(self.record.facts.candidates) + sum(map(math.log, grids))

    def stochastic_size(self) -> int:
        return sum(each.size for each in self.distributions)

    def set_sampling(self, sampling: str, shards: int) -> None:
        raise NotImplementedError

    def draws_for(self, outputs: Nest) -> Draws | None:
        """What the forward pass that gave `outputs` left for the loss."""
        raise NotImplementedError


class ModelObjective(bases.Loss, abc.ABC):
    """A loss that is a function of the whole stochastic model."""

    from_logits: bool | None

    @abc.abstractmethod
    def attach(self, model: BoundOwner) -> None:
        """Called by `compile`, also after loading."""

    @abc.abstractmethod
    def review(self) -> None:
        """Called when `fit` ends."""

    @abc.abstractmethod
    def label_check(self, sample: Batch) -> LabelReader:
        """Checks the loss on a few rows, and returns the check for the labels of any others."""
