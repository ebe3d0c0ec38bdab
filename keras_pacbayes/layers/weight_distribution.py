"""The prior and posterior over one layer's weights."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pacbayes import _backend
from keras_pacbayes._typing import Namespace, Tensor
from keras_pacbayes.distributions import FAMILIES

# Keeps exp(2 * log_scale) and its inverse far inside float32.
_LOG_SCALE_RANGE = (-20.0, 10.0)


class Untracked:
    """Holds another layer's objects without Keras counting or saving them a second time."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = tuple(items)


class ExposesDistributions:
    """Keeps `posterior` and `prior` from Keras's saving, which evaluates every listed property."""

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in ("posterior", "prior")]


class WeightDistribution(ExposesDistributions, keras.Layer):
    """A fixed prior and a trainable posterior over the weights of one layer.

    The layer's own variables are the prior's centre, which training never writes to. Instances
    come from `model.distributions`.

    Attributes:
        layer_path: where the layer is in the network.
        posterior: a TFP distribution over the layer's weights, flattened and joined.
        prior: the same for the prior.
    """

    def __init__(
        self,
        centres: Sequence[keras.Variable],
        layer_path: str,
        family: str,
        scale_grid: Sequence[float] = (),
        prior_scale: float = 1.0,
        gain: float = 1.0,
    ) -> None:
        super().__init__(name="weight_distribution", dtype="float32")
        self.layer_path = layer_path
        self.family_name = family
        self.scale_grid = tuple(scale_grid)
        self._centres = Untracked(centres)
        self._shifts = [self._filled(f"{c.name}_shift", c.shape) for c in centres]
        self._log_scales = [self._filled(f"{c.name}_log_scale", c.shape) for c in centres]
        self._prior_scale = self._filled("prior_scale", (), prior_scale, trainable=False)
        self._gain = self._filled("gain", (), gain, trainable=False)
        self.built = True

    def start_at_prior(self, prior_scale: float, gain: float) -> None:
        """`gain` is how many prior scales a weight moves per unit step of the optimizer."""
        self._prior_scale.assign(prior_scale)
        self._gain.assign(gain)
        for variable in (*self._shifts, *self._log_scales):
            variable.assign(ops.zeros(variable.shape, "float32"))

    def recentre(self) -> None:
        """Moves the prior's centre to the posterior mean. Only a conversion may do this."""
        for centre, mean in zip(self.centres(), self.means(), strict=True):
            centre.assign(mean)

    def centres(self) -> tuple[keras.Variable, ...]:
        return self._centres.items

    @property
    def size(self) -> int:
        return sum(math.prod(centre.shape) for centre in self.centres())

    @property
    def initial_scale(self) -> float:
        return float(self._prior_scale.numpy())

    @property
    def prior_scale(self) -> float:
        """The prior's scale: the grid's best for today's posterior, where there is a grid."""
        return self.initial_scale * float(self._kl_and_stretch(np)[1])

    @property
    def posterior(self) -> Any:
        shift, log_scale = (np.concatenate([a.ravel() for a in p]) for p in self._parameters(np))
        scale = self.initial_scale
        family = FAMILIES[self.family_name]
        return family.as_tfp(self._flat_centre() + scale * shift, scale * np.exp(log_scale))

    @property
    def prior(self) -> Any:
        centre = self._flat_centre()
        return FAMILIES[self.family_name].as_tfp(centre, np.full_like(centre, self.prior_scale))

    def kl(self) -> Tensor:
        """KL(posterior || prior) as a differentiable tensor."""
        return self._kl_and_stretch(ops)[0]

    def exact_kl(self) -> float:
        """KL(posterior || prior) in float64."""
        return float(np.maximum(self._kl_and_stretch(np)[0], 0.0))

    def means(self) -> list[Tensor]:
        return self._to_weights(self._parameters(ops)[0])

    def moments(self) -> list[tuple[Tensor, Tensor]]:
        """Each weight's posterior location and scale."""
        scales = [self._prior_scale * ops.exp(s) for s in self._parameters(ops)[1]]
        return list(zip(self.means(), scales, strict=True))

    def mean_and_variance(self, xp: Namespace) -> tuple[Tensor, Tensor]:
        """The posterior's, as flat vectors."""
        centres = [_read(centre, xp) for centre in self.centres()]
        centre, shift, log_scale = (
            xp.concatenate([xp.reshape(part, (-1,)) for part in parts])
            for parts in (centres, *self._parameters(xp))
        )
        scale, family = _read(self._prior_scale, xp), FAMILIES[self.family_name]
        return centre + scale * shift, family.variance * xp.square(scale * xp.exp(log_scale))

    def sample(self, key: Tensor, count: int) -> tuple[list[Tensor], Tensor]:
        """`count` posterior draws of each weight, and log prior - log posterior for each draw."""
        family = FAMILIES[self.family_name]
        stretch = self._kl_and_stretch(ops)[1] if self.scale_grid else None
        draws, log_ratios = [], ops.zeros((count,), "float32")
        for shift, log_scale, noise in zip(
            *self._parameters(ops), self._noise(key, count), strict=True
        ):
            draw = shift + ops.exp(log_scale) * noise
            draws.append(draw)
            if stretch is not None:
                draw, log_scale = draw / stretch, log_scale - ops.log(stretch)
            terms = family.log_ratio(noise, draw, log_scale)
            log_ratios += ops.sum(ops.reshape(terms, (count, -1)), axis=1)
        return self._to_weights(draws), log_ratios

    def exact_sample(
        self, uniform: Callable[[tuple[int, ...]], np.ndarray]
    ) -> tuple[list[np.ndarray], float]:
        """One draw made in float64 from uniform numbers, and its log posterior - log prior."""
        family, stretch = FAMILIES[self.family_name], float(self._kl_and_stretch(np)[1])
        values, log_ratio = [], 0.0
        for centre, shift, log_scale in zip(self.centres(), *self._parameters(np), strict=True):
            noise = family.quantile(uniform(shift.shape))
            draw = shift + np.exp(log_scale) * noise
            value = _read(centre, np) + self.initial_scale * draw
            values.append(np.asarray(value, centre.numpy().dtype))
            log_ratio -= family.log_ratio(noise, draw / stretch, log_scale - np.log(stretch)).sum()
        return values, float(log_ratio)

    def sample_prior(self, key: Tensor, count: int, stretch: Tensor = 1.0) -> list[Tensor]:
        """`count` draws at `stretch` times the initial scale."""
        return self._to_weights([stretch * noise for noise in self._noise(key, count)])

    def _filled(
        self, name: str, shape: tuple[int, ...], value: float = 0.0, trainable: bool = True
    ) -> keras.Variable:
        initializer = keras.initializers.Constant(value)
        return self.add_weight(shape, initializer, trainable=trainable, autocast=False, name=name)

    def _flat_centre(self) -> np.ndarray:
        return np.concatenate([_read(centre, np).ravel() for centre in self.centres()])

    def _parameters(self, xp: Namespace) -> tuple[list[Tensor], list[Tensor]]:
        gain = _read(self._gain, xp)
        return (
            [gain * _read(shift, xp) for shift in self._shifts],
            [xp.clip(_read(log_scale, xp), *_LOG_SCALE_RANGE) for log_scale in self._log_scales],
        )

    def _noise(self, key: Tensor, count: int) -> list[Tensor]:
        keys = _backend.split_key(key, len(self.centres()))
        family = FAMILIES[self.family_name]
        return [family.noise(keys[i], (count, *c.shape)) for i, c in enumerate(self.centres())]

    def _to_weights(self, standardised: Sequence[Tensor]) -> list[Tensor]:
        return [
            centre.value + ops.cast(self._prior_scale * w, centre.value.dtype)
            for centre, w in zip(self.centres(), standardised, strict=True)
        ]

    def _kl_and_stretch(self, xp: Namespace) -> tuple[Tensor, Tensor]:
        """The KL, and the prior's scale as a multiple of the initial one."""
        family = FAMILIES[self.family_name]
        shifts, log_scales = self._parameters(xp)
        kl = sum(xp.sum(family.kl(*pair, xp)) for pair in zip(shifts, log_scales, strict=True))
        if not self.scale_grid:
            return kl, 1.0
        # Stretching the prior only rescales the posterior's expected energy under it.
        energy = kl + sum(map(xp.sum, log_scales)) + self.size / family.power
        grid = np.array(self.scale_grid) if xp is np else ops.array(self.scale_grid, "float32")
        stretches = grid / _read(self._prior_scale, xp)
        logs = xp.log(stretches)
        kls = kl + energy * xp.expm1(-family.power * logs) + self.size * logs
        best = xp.argmin(kls)
        return xp.take(kls, best), xp.take(stretches, best)


def _read(variable: keras.Variable, xp: Namespace) -> Tensor:
    return np.asarray(variable.numpy(), np.float64) if xp is np else ops.convert_to_tensor(variable)
