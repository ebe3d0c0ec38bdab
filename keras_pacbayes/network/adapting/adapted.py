"""A frozen network with low-rank adapters beside some of its layers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_pacbayes._backend import bases, keras_private
from keras_pacbayes._backend.configs import built_layer
from keras_pacbayes._backend.keras_private import Untracked
from keras_pacbayes._support.aliases import Namespace, Nest, Tensor
from keras_pacbayes._support.text import some
from keras_pacbayes.network import graph
from keras_pacbayes.network.adapting.adapter import Adapter, HeadUpdate, Update
from keras_pacbayes.network.reference import Assignments, Routes
from keras_pacbayes.network.renumbering import without_helpers


class Head(NamedTuple):
    """A layer's number in `layers_of(base)`, its path, and a typical input to it, or none."""

    number: int
    path: str
    centre: Sequence[float]


@keras.saving.register_keras_serializable("keras_pacbayes")
class Adapted(bases.Model):
    """Runs `base` unchanged, while its adapted layers' outputs are added to.

    Args:
        targets: the adapted layers, each as its number in `layers_of(base)` and its path.
        merges_draws: whether several draws can share one pass through `base`.
        heads: the new Dense layers that train whole, each as a `Head`.
    """

    def __init__(
        self,
        base: keras.Model,
        targets: Sequence[Sequence[Any]],
        rank: int,
        alpha: float,
        dropout: float,
        merges_draws: bool = False,
        heads: Sequence[Sequence[Any]] = (),
    ) -> None:
        super().__init__(name=f"{base.name}_lora", dtype="float32", autocast=False)
        self.base = base
        layers = graph.layers_of(base)
        self.adapters: list[Update] = [
            *(Adapter(layers[i].layer, path, rank, alpha / rank, dropout) for i, path in targets),
            *(HeadUpdate(layers[i].layer, path, centre) for i, path, centre in heads),
        ]
        settings = {
            "targets": [list(target) for target in targets],
            "rank": rank,
            "alpha": alpha,
            "dropout": dropout,
            "merges_draws": merges_draws,
            "heads": [list(head) for head in heads],
        }
        self._untracked = Untracked([settings])
        self.built = True

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments after `base`."""
        return self._untracked.items[0]

    @property
    def output_names(self) -> list[str]:
        return getattr(self.base, "output_names", [])

    @property
    def rounds_when_merged(self) -> bool:
        return any(each.target_kernel.is_int8 for each in self.adapters)

    def adapter_weights(self) -> list[keras.Variable]:
        return [weight for each in self.adapters for weight in each.weights]

    def call(self, inputs: Nest, training: bool = False) -> Nest:
        routes = ((each.target, functools.partial(each.route, training)) for each in self.adapters)
        with keras_private.intercept(routes):
            return self.base(inputs, training=training)

    def routes_for_draws(self, draws: Assignments) -> Routes | None:
        """Gives the adapters stacked draws, so that `base` runs once on all groups of rows."""
        stacks = {id(variable): values for variable, values in draws}
        own = set(map(id, self.adapter_weights()))
        if not self.settings["merges_draws"] or stacks.keys() != own:
            return None

        def stacked(each: Update, _: Callable[..., Tensor], x: Tensor, training: bool) -> Tensor:
            return each.by_draw(x, [stacks[id(weight)] for weight in each.weights], training)

        return [(each, functools.partial(stacked, each)) for each in self.adapters]

    def merging_problems(self, shared: frozenset[int]) -> list[str]:
        """`shared` is from `Usage`."""
        named = [*self.settings["targets"], *self.settings["heads"]]
        tied = [
            path
            for each, (_, path, *_) in zip(self.adapters, named, strict=True)
            if id(each.target.kernel) in shared
            or (isinstance(each, HeadUpdate) and id(each.target.bias) in shared)
        ]
        if not tied:
            return []
        return [
            f"The kernel of {some(tied)} is also used outside its layer, where an adapter would "
            "not act until it is merged. Leave it out of `layers=`, or if it is a new head, set "
            "its `trainable` to False."
        ]

    def merged(self, weights: Assignments, xp: Namespace = np) -> Assignments:
        """The weights of `base` that have the effect of the adapters with these weights."""
        values = {id(variable): value for variable, value in weights}
        return [
            pair
            for each in self.adapters
            for pair in each.merged([values[id(weight)] for weight in each.weights], xp)
        ]

    def get_config(self) -> dict[str, Any]:
        return {"base": keras.saving.serialize_keras_object(self.base), **self.settings}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Adapted":
        base = built_layer(config["base"], custom_objects)
        return cls.stored(base, {name: value for name, value in config.items() if name != "base"})

    @classmethod
    def stored(cls, base: keras.Model, settings: dict[str, Any]) -> "Adapted":
        """From the `settings` in a file. Only those of format 1 have no heads."""
        if "heads" not in settings:
            settings = {**settings, "targets": without_helpers(base, settings["targets"])}
        return cls(base, **settings)

    def get_build_config(self) -> None:
        """The constructor builds everything."""


def base_of(network: keras.Model) -> keras.Model:
    return network.base if isinstance(network, Adapted) else network


def merged_into_base(network: keras.Model, weights: Assignments) -> tuple[keras.Model, Assignments]:
    if isinstance(network, Adapted):
        return network.base, network.merged(weights)
    return network, weights
