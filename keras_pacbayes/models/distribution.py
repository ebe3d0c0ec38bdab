"""The prior and posterior over one layer's weights, and the keys that draws are made from."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
from keras import ops

from keras_pacbayes._types import Namespace, Tensor
from keras_pacbayes.backend import backend, bases
from keras_pacbayes.backend.keras_private import (
    Untracked,
    add_weight,
    own_weights,
    remove_weight,
    replace_weight,
    tf,
)
from keras_pacbayes.backend.reference import Assignments
from keras_pacbayes.models.families import (
    FAMILIES,
    GRID_SIZE,
    LOG_SCALE_GAIN,
    Family,
    Subspace,
    as_float64,
    growth,
    live,
    raw_growth,
    weight_size,
)

# Keeps exp(2 * log_scale) and its inverse far inside float32.
LOG_SCALE_RANGE = (-20.0, 10.0)

_NARROW_LOG_SCALE = -3.0


class Moments(NamedTuple):
    """Of each entry of one weight. With a scale for each unit, the variance has one row."""

    mean: Tensor
    variance: Tensor


class ExposesDistributions:
    """Keeps these from Keras's saving, which evaluates and stores every listed property."""

    def __dir__(self) -> list[str]:
        hidden = ("posterior", "prior", "family", "distributions")
        return [name for name in super().__dir__() if name not in hidden]


class WeightDistribution(ExposesDistributions, bases.Layer):
    """A fixed prior and a trainable posterior over the weights of one layer.

    The layer's own variables are the prior's centre, which training never writes to. Instances
    come from `model.distributions`.

    Attributes:
        layer_path: where the layer is in the network.
        posterior: a TFP distribution over the layer's weights, flattened and joined. In a
            subspace it is over the coordinates of their change. On TensorFlow it follows the
            variables and has their gradients. Elsewhere it is a snapshot.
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
        subspace_dimension: int = 0,
        inherits: bool = False,
        learns_scale: bool = False,
        scale_per_unit: bool = False,
    ) -> None:
        """`inherits`: whether the prior is an earlier posterior, with a scale for each weight."""
        # TensorBoard's tags come from the variables' paths, and so from this name.
        super().__init__(name=f"posterior.{layer_path.replace('/', '.')}", dtype="float32")
        self.supports_jit = backend.compiles_draws
        self.layer_path, self.inherits = layer_path, inherits
        self.family_name = family
        self.scale_grid = tuple(scale_grid)
        self.subspace_dimension = subspace_dimension
        self._centres = Untracked(centres)
        parts = [(centre.name, tuple(centre.shape)) for centre in centres]
        self._subspace = None
        if subspace_dimension:
            self._subspace = Subspace([shape for _, shape in parts], subspace_dimension)
            parts = [("subspace", (subspace_dimension,))]
        self._shifts = [self._filled(f"{name}_shift", shape) for name, shape in parts]
        self._log_scales = [
            self._filled(f"{name}_log_scale", _per_unit(shape) if scale_per_unit else shape)
            for name, shape in parts
        ]
        self._prior_scale = self._filled("prior_scale", (), prior_scale, trainable=False)
        self._gain = self._filled("gain", (), gain, trainable=False)
        self._widths = [
            self._filled(f"{name}_width", shape, 1.0, trainable=False)
            for name, shape in parts
            if inherits
        ]
        self.learns_scale = learns_scale
        self._growth = self._filled("growth", ()) if learns_scale else None
        self.built = True

    def start_at_prior(self, prior_scale: float, gain: float) -> None:
        """`gain` is how many prior scales a weight moves per unit step of the optimizer."""
        self._prior_scale.assign(prior_scale)
        self._gain.assign(gain)
        growths: list[Any] = [self._growth] if self.learns_scale else []
        for variable in (*self._shifts, *self._log_scales, *growths):
            variable.assign(ops.zeros(variable.shape, "float32"))

    def start_narrow(self) -> None:
        """Like a plain layer, since an unbounded loss would drown in the noise of the prior."""
        if self._growth is not None:
            self._growth.assign(raw_growth(weight_size(self.centres()) / self.initial_scale))
        for variable in self._log_scales:
            variable.assign(np.full(variable.shape, _NARROW_LOG_SCALE / self._log_scale_gain))

    def load_own_variables(self, store: Any) -> None:
        """The file says whether the prior's scale trains, and whether units share a scale."""
        for place, old in enumerate(self._log_scales):
            stored = np.shape(store[str(len(self._shifts) + place)])
            whole = tuple(self._shifts[place].shape)
            if stored != tuple(old.shape) and stored in (whole, _per_unit(whole)):
                self._log_scales[place] = self._filled(old.name, stored)
                replace_weight(self, old, self._log_scales[place])
        if self.learns_scale and len(store.keys()) == len(own_weights(self)) - 1:
            remove_weight(self, self._growth)
            self.learns_scale, self._growth = False, None
        super().load_own_variables(store)

    def recentre(self) -> None:
        """Moves the prior's centre to the posterior mean. Only a conversion may do this."""
        for centre, mean in zip(self.centres(), self.means(), strict=True):
            centre.assign(mean)

    def inherit(self, earlier: "WeightDistribution") -> None:
        """Makes `earlier`'s posterior the prior. Only a conversion may do this."""
        for centre, mean in zip(self.centres(), earlier.means(), strict=True):
            centre.assign(mean)
        widths = earlier._widened(list(map(np.exp, earlier._in_prior_units(np)[1])), np)
        for variable, width in zip(self._widths, widths, strict=True):
            variable.assign(width)
        self.start_at_prior(float(earlier._unit(np)), earlier.gain)

    def centres(self) -> tuple[keras.Variable, ...]:
        return self._centres.items

    def prior_shape(self) -> list[np.ndarray]:
        """What defines the prior beside its centre, family and scale. For most, nothing."""
        widths = [width.numpy() for width in self._widths]
        shape = [np.array(self.subspace_dimension), *widths] if self._subspace else widths
        return [*shape, np.array(GRID_SIZE)] if self.learns_scale else shape

    @property
    def has_plain_prior(self) -> bool:
        """Whether it has one scale, for independent weights."""
        return not (self._subspace or self._widths)

    @property
    def scale_per_unit(self) -> bool:
        """Whether the weights into one unit of a Dense layer share their posterior's scale."""
        return self._log_scales[0].shape != self._shifts[0].shape

    @property
    def prior_count(self) -> int:
        """The number of priors that training picks among."""
        return GRID_SIZE if self.learns_scale else len(self.scale_grid) or 1

    @property
    def family(self) -> Family:
        return FAMILIES[self.family_name]

    @property
    def size(self) -> int:
        return sum(math.prod(centre.shape) for centre in self.centres())

    @property
    def gain(self) -> float:
        """How many prior scales a weight moves per unit step of the optimizer."""
        return float(self._gain.numpy())

    @property
    def has_moved(self) -> bool:
        """Whether the posterior's mean has left the prior's."""
        return any(np.any(shift.numpy()) for shift in self._shifts)

    @property
    def initial_scale(self) -> float:
        return float(self._prior_scale.numpy())

    @property
    def prior_scale(self) -> float:
        """The prior's scale: as learnt, or the best on `scale_grid` for today's posterior."""
        return float(self._unit(np)) * self.stretch

    @property
    def stretch(self) -> float:
        """The prior's scale in the posterior's units. It is 1 without a `scale_grid`."""
        return float(self._stretch(np))

    @property
    def posterior(self) -> Any:
        mean, scale = live(self._live_mean, self.weights), live(self._live_scale, self.weights)
        return self.family.as_tfp(mean, scale)

    @property
    def prior(self) -> Any:
        return self.family.as_tfp(*self._live_prior(0.0, 1.0))

    @property
    def is_mean_field_gaussian(self) -> bool:
        return self.family_name == "normal" and not self._subspace

    def law(self) -> Any:
        """The posterior as a `Law`, for one trace."""
        return self

    def standardised(self) -> tuple[np.ndarray, np.ndarray]:
        """The posterior's shifts and scales, flat and in units of the prior's scale."""
        shifts, log_scales = (flat_vector(parts, np) for parts in self._in_prior_units(np))
        return shifts / self.stretch, np.exp(log_scales) / self.stretch

    def kl(self) -> Tensor:
        """KL(posterior || prior) as a differentiable tensor."""
        return self._kl_and_stretch(ops)[0]

    def exact_kl(self) -> float:
        """KL(posterior || prior) in float64."""
        return float(np.maximum(self._kl_and_stretch(np)[0], 0.0))

    def kl_estimate(self) -> float:
        """For showing. It is sampled where the KL has no closed form."""
        return self.exact_kl()

    def means(self, xp: Namespace = ops) -> list[Tensor]:
        gain = _read(self._gain, xp)
        return self._to_weights([gain * _read(shift, xp) for shift in self._shifts], xp)

    def moments(self, xp: Namespace = ops) -> list[Moments]:
        """The posterior's."""
        return list(map(Moments, self.means(xp), self._variances(self._clipped_log_scales(xp), xp)))

    def mean_and_variance(self, xp: Namespace) -> tuple[Tensor, Tensor]:
        """The posterior's, as flat vectors."""
        means, variances = zip(*self.moments(xp), strict=True)
        return flat_vector(means, xp), flat_vector(_spread_like(means, variances, xp), xp)

    def raw_weights(self) -> list[tuple[Tensor, ...]]:
        """Outside a subspace, each weight's centre, shift, log scale, gain and unit.

        A draw is `centre + unit * (gain * shift + exp(log_scale) * noise)`.
        """
        gain, unit = _read(self._gain, ops), self._unit(ops)
        units = self._widened([unit] * len(self._shifts), ops)
        parts = zip(self.centres(), self._shifts, self._raw_log_scales(ops), units, strict=True)
        return [
            (_read(centre, ops), _read(shift, ops), log_scale, gain, unit)
            for centre, shift, log_scale, unit in parts
        ]

    def sample(self, key: Tensor, count: int) -> tuple[list[Tensor], Tensor]:
        """`count` posterior draws of each weight, and log prior - log posterior for each draw."""
        family, stretch = self.family, self._stretch(ops)
        draws, log_ratios = [], ops.zeros((count,), "float32")
        parts = zip(*self._in_prior_units(ops), self._noise(key, count), strict=True)
        for shift, log_scale, noise in parts:
            draw = shift + ops.exp(log_scale) * noise
            draws.append(draw)
            if self.scale_grid:
                draw, log_scale = draw / stretch, log_scale - ops.log(stretch)
            terms = family.log_ratio(noise, draw, log_scale)
            log_ratios += ops.sum(ops.reshape(terms, (count, -1)), axis=1)
        return self._to_weights(draws, ops), log_ratios

    def exact_sample(
        self, uniform: Callable[[tuple[int, ...]], np.ndarray]
    ) -> tuple[list[np.ndarray], float]:
        """One draw made in float64 from uniform numbers, and its log posterior - log prior."""
        family, stretch = self.family, self.stretch
        draws, log_ratio = [], 0.0
        for shift, log_scale in zip(*self._in_prior_units(np), strict=True):
            noise = family.quantile(uniform(shift.shape))
            draws.append(shift + np.exp(log_scale) * noise)
            terms = family.log_ratio(noise, draws[-1] / stretch, log_scale - np.log(stretch))
            log_ratio -= terms.sum()
        pairs = zip(self._to_weights(draws, np), self.centres(), strict=True)
        return [np.asarray(w, centre.numpy().dtype) for w, centre in pairs], float(log_ratio)

    def sample_prior(self, key: Tensor, count: int, stretch: float = 1.0) -> list[Tensor]:
        """`count` draws with a scale of `stretch`, in the posterior's units."""
        return self._to_weights([stretch * noise for noise in self._noise(key, count)], ops)

    def _filled(
        self, name: str, shape: tuple[int, ...], value: float = 0.0, trainable: bool = True
    ) -> keras.Variable:
        initializer = keras.initializers.Constant(value)
        return add_weight(self, shape, initializer, trainable=trainable, autocast=False, name=name)

    # `prior` and `posterior` are in float64, or a tiny scale would be lost beside its centre.
    def _live_mean(self) -> Tensor:
        shift = _flat64(self._shifts) * as_float64(backend.read(self._gain))
        return self._live_centre() + self._live_units() * shift

    def _live_scale(self) -> Tensor:
        values = _spread_like(self._shifts, [*map(backend.read, self._log_scales)], ops)
        log_scale = self._log_scale_gain * as_float64(flat_vector(values, ops))
        return self._live_units() * tf.exp(tf.clip_by_value(log_scale, *LOG_SCALE_RANGE))

    def _live_prior(self, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        def units() -> Tensor:
            return self._live_units() * as_float64(self._stretch(ops))

        moved = live(lambda: self._live_centre() + loc * units(), self.weights)
        return moved, live(lambda: scale * units(), self.weights)

    def _live_centre(self) -> Tensor:
        return np.zeros(self.subspace_dimension) if self._subspace else _flat64(self.centres())

    def _live_units(self) -> Tensor:
        dimension = self.subspace_dimension or self.size
        widths = _flat64(self._widths) if self._widths else np.ones(dimension)
        return as_float64(self._unit(ops)) * widths

    def _in_prior_units(self, xp: Namespace) -> tuple[list[Tensor], list[Tensor]]:
        gain = _read(self._gain, xp)
        shifts = [gain * _read(shift, xp) for shift in self._shifts]
        return shifts, _spread_like(shifts, self._clipped_log_scales(xp), xp)

    def _clipped_log_scales(self, xp: Namespace) -> list[Tensor]:
        return [xp.clip(log_scale, *LOG_SCALE_RANGE) for log_scale in self._raw_log_scales(xp)]

    def _raw_log_scales(self, xp: Namespace) -> list[Tensor]:
        values = [_read(log_scale, xp) for log_scale in self._log_scales]
        return [self._log_scale_gain * value for value in values] if self.learns_scale else values

    @property
    def _log_scale_gain(self) -> float:
        return LOG_SCALE_GAIN if self.learns_scale else 1.0

    def _unit(self, xp: Namespace) -> Tensor:
        """The size of a weight that the posterior's parameters call 1."""
        unit = _read(self._prior_scale, xp)
        return unit * growth(_read(self._growth, xp), xp) if self.learns_scale else unit

    def _noise(self, key: Tensor, count: int) -> list[Tensor]:
        keys = backend.split_key(key, len(self._shifts))
        return [self.family.noise(keys[i], (count, *s.shape)) for i, s in enumerate(self._shifts)]

    def _widened(self, standardised: Sequence[Tensor], xp: Namespace) -> Sequence[Tensor]:
        if not self._widths:
            return standardised
        return [w * _read(width, xp) for w, width in zip(standardised, self._widths, strict=True)]

    def _to_weights(self, standardised: Sequence[Tensor], xp: Namespace) -> list[Tensor]:
        unit = self._unit(xp)
        changes = [unit * w for w in self._widened(standardised, xp)]
        if self._subspace:
            changes = self._subspace.spread(changes[0], xp)
        pairs = zip(self.centres(), changes, strict=True)
        if xp is np:
            return [_read(centre, np) + change for centre, change in pairs]
        return [backend.frozen(c) + ops.cast(change, c.value.dtype) for c, change in pairs]

    def _variances(self, log_scales: Sequence[Tensor], xp: Namespace) -> list[Tensor]:
        unit = self._unit(xp) * math.sqrt(self.family.variance)
        scales = self._widened([xp.exp(log_scale) for log_scale in log_scales], xp)
        variances = [xp.square(unit * scale) for scale in scales]
        return self._subspace.spread(variances[0], xp, False) if self._subspace else variances

    def _stretch(self, xp: Namespace) -> Tensor:
        return self._kl_and_stretch(xp)[1] if self.scale_grid else 1.0

    def _kl_and_stretch(self, xp: Namespace) -> tuple[Tensor, Tensor]:
        """The KL, and the prior's scale as a multiple of the initial one."""
        family = self.family
        shifts, log_scales = self._in_prior_units(xp)
        kl = sum(xp.sum(family.kl(*pair, xp)) for pair in zip(shifts, log_scales, strict=True))
        if not self.scale_grid:
            return kl, 1.0
        # Stretching the prior only rescales the posterior's expected energy under it.
        dimension = self.subspace_dimension or self.size
        energy = kl + sum(map(xp.sum, log_scales)) + dimension / family.power
        grid = np.array(self.scale_grid) if xp is np else ops.array(self.scale_grid, "float32")
        stretches = grid / _read(self._prior_scale, xp)
        logs = xp.log(stretches)
        kls = kl + energy * xp.expm1(-family.power * logs) + dimension * logs
        best = xp.argmin(kls)
        return xp.take(kls, best), xp.take(stretches, best)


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
        each = self.distribution
        log_scales = [ops.zeros(log_scale.shape, "float32") for log_scale in each._log_scales]
        variances = each._variances(log_scales, ops)
        pairs = zip(each.centres(), variances, strict=True)
        return [Moments(centre.value, self.stretch**2 * variance) for centre, variance in pairs]

    def kl(self) -> Tensor:
        return 0.0


def sample_together(
    group: Sequence[WeightDistribution], key: Tensor, count: int
) -> tuple[list[list[Tensor]], Tensor, Tensor]:
    """Each one's draws, their joint log ratios without a gradient, and their joint KL.

    It is for small Gaussian layers with plain priors, whose time goes to the number of operations.
    As one vector they need no more of those than a single layer.
    """

    def joined(variables: Iterable[keras.Variable]) -> Tensor:
        return flat_vector([*map(backend.read, variables)], ops)

    def stacked(variables: Iterable[keras.Variable | None]) -> Tensor:
        return ops.stack([ops.zeros(()) if v is None else backend.read(v) for v in variables])

    owners = np.repeat(np.arange(len(group), dtype=np.int32), [each.size for each in group])
    gains = ops.take(stacked(each._gain for each in group), owners)
    shift = gains * joined(v for each in group for v in each._shifts)
    log_gains = ops.array(np.array([each._log_scale_gain for each in group], np.float32)[owners])
    log_scale = log_gains * joined(v for each in group for v in each._log_scales)
    log_scale = ops.clip(log_scale, *LOG_SCALE_RANGE)
    growths = growth(stacked(each._growth for each in group), ops)
    units = ops.take(growths * stacked(each._prior_scale for each in group), owners)

    family, centres = FAMILIES["normal"], [centre for each in group for centre in each.centres()]
    noise = family.noise(key, (count, len(owners)))
    draws = shift + ops.exp(log_scale) * noise
    log_ratios = ops.stop_gradient(ops.sum(family.log_ratio(noise, draws, log_scale), axis=1))
    flat = ops.stop_gradient(joined(centres)) + units * draws
    weights = iter(cut_like(centres, flat, ops))
    by_layer = [[next(weights) for _ in each.centres()] for each in group]
    return by_layer, log_ratios, ops.sum(family.kl(shift, log_scale, ops))


class NoiseStream(bases.Layer):
    """Unlike `keras.random.SeedGenerator`, it resumes after loading and differs by replica."""

    def __init__(self, seed: int | None = None) -> None:
        super().__init__(name="noise", dtype="float32")
        # `keras.utils.set_random_seed` seeds Python's generator.
        generator = np.random.default_rng(random.getrandbits(63) if seed is None else seed)
        first = int(generator.integers(2**31))
        self._state = self.add_weight(
            name="state",
            shape=(2,),
            dtype=backend.stored_key_dtype,
            initializer=lambda shape, dtype: ops.array([first, 0], dtype),
            trainable=False,
            aggregation="none",
        )
        self.built = True

    def next_keys(self, count: int) -> Tensor:
        key = ops.cast(self._state.value, backend.key_dtype)
        self._state.assign(self._state + ops.array([0, 1], backend.stored_key_dtype))
        return backend.split_key(backend.replica_key(key), count)


def flat_vector(parts: Sequence[Tensor], xp: Namespace) -> Tensor:
    return xp.concatenate([xp.reshape(part, (-1,)) for part in parts])


def flat_values(variables: Sequence[keras.Variable]) -> np.ndarray:
    return flat_vector([variable.numpy() for variable in variables], np).astype(np.float32)


def cut_like(weights: Sequence[Tensor], flat: Tensor, xp: Namespace) -> list[Tensor]:
    """Cuts the last axis of `flat` into the weights' shapes, and keeps any axes before it."""
    ends = [*itertools.accumulate(math.prod(weight.shape) for weight in weights)]
    parts = xp.split(flat, ends[:-1], axis=-1) if len(ends) > 1 else [flat]
    return [
        xp.reshape(part, (*flat.shape[:-1], *weight.shape))
        for part, weight in zip(parts, weights, strict=True)
    ]


def unflattened(variables: Sequence[keras.Variable], flat: Tensor) -> Assignments:
    return list(zip(variables, cut_like(variables, flat, ops), strict=True))


def _per_unit(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1, shape[1]) if len(shape) == 2 else shape


def _spread_like(weights: Sequence[Any], values: Sequence[Tensor], xp: Namespace) -> list[Tensor]:
    """Gives each weight the value of its unit."""
    shapes = [tuple(weight.shape) for weight in weights]
    return [
        value if tuple(value.shape) == shape else xp.broadcast_to(value, shape)
        for value, shape in zip(values, shapes, strict=True)
    ]


def _flat64(variables: Sequence[keras.Variable]) -> Tensor:
    return tf.concat([tf.reshape(as_float64(backend.read(v)), [-1]) for v in variables], 0)


def _read(variable: keras.Variable, xp: Namespace) -> Tensor:
    return np.asarray(variable.numpy(), np.float64) if xp is np else backend.read(variable)
