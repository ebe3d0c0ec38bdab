"""What a layer's weights can be drawn from."""

from dataclasses import dataclass
from typing import Protocol

from keras_pacbayes._support.aliases import Tensor
from keras_pacbayes.weights.distribution import Moments, WeightDistribution


class Law(Protocol):
    """What weights are drawn from: a `WeightDistribution`'s posterior, or one that stands in."""

    def sample(self, key: Tensor, count: int) -> tuple[list[Tensor], Tensor]: ...

    def moments(self) -> list[Moments]: ...

    def kl(self) -> Tensor: ...


@dataclass(frozen=True)
class PriorLaw:
    """The prior in the posterior's place, with a scale of `stretch` in the posterior's units."""

    distribution: WeightDistribution
    stretch: float = 1.0

    def sample(self, key: Tensor, count: int) -> tuple[list[Tensor], Tensor]:
        return self.distribution.sample_prior(key, count, self.stretch), 0.0

    def moments(self) -> list[Moments]:
        return self.distribution.prior_moments(self.stretch)

    def kl(self) -> Tensor:
        return 0.0
