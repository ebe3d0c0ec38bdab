"""How a stochastic model was set up."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import keras

from keras_pacbayes._backend import keras_private
from keras_pacbayes.data.reading.forms import InputForm
from keras_pacbayes.layers.stochastic import Stochastic
from keras_pacbayes.models.hub.preprocessor_digest import preprocessor_digest
from keras_pacbayes.network import graph
from keras_pacbayes.network.inputs import input_form
from keras_pacbayes.network.outputs import OutputInfo
from keras_pacbayes.weights.distribution import WeightDistribution
from keras_pacbayes.weights.tfp.distribution import TfpDistribution


@dataclass
class Settings:
    """Plain data, kept apart because Keras would track and save a model's lists.

    Attributes:
        choices: for each stochastic layer, its number in `layers_of`, its path, and the positions
            of the drawn weights among its own. A `Stochastic` layer has no positions.
        subspace: for each choice, its subspace's dimension or 0. Empty stands for all 0.
        inherits: whether the prior is an earlier posterior.
        tfp: the arguments `prior` and `posterior`, as `tfp_settings` gives them.
        learnt_scales: for each choice, whether its prior's scale trains. Empty stands for none.
    """

    choices: Sequence[Sequence[Any]]
    outputs: list[OutputInfo] | None
    distribution: str = "normal"
    scale_grid: Sequence[float] = ()
    train_batch_norm: bool = False
    subspace: Sequence[int] = ()
    inherits: bool = False
    tfp: dict[str, Any] | None = None
    learnt_scales: Sequence[bool] = ()

    def __post_init__(self) -> None:
        self.choices = [choice[:3] for choice in self.choices]
        self.outputs = [OutputInfo(*output) for output in self.outputs or ()] or None
        self._forms: dict[tuple[bool, str], InputForm] = {}

    def input_form(self, network: keras.Model, with_preprocessor: bool) -> InputForm:
        """It is kept while a Task's preprocessor stays the same, since that is slow to trace."""
        case = (with_preprocessor, preprocessor_digest(network))
        if case not in self._forms:
            self._forms = {case: input_form(network, with_preprocessor)}
        return self._forms[case]

    def config(self) -> dict[str, Any]:
        """The constructor's arguments, with lists for tuples."""
        return json.loads(json.dumps(asdict(self)))

    def distributions_for(self, network: keras.Model) -> list[WeightDistribution]:
        layers = graph.layers_of(network)
        dimensions = self.subspace or [0] * len(self.choices)
        learnt = self.learnt_scales or [False] * len(self.choices)
        distributions = []
        for number, (index, path, positions) in enumerate(self.choices):
            layer = layers[index].layer
            if isinstance(layer, Stochastic):
                layer.weight_distribution.layer_path = path
                distributions.append(layer.weight_distribution)
                continue
            own = keras_private.own_weights(layer)
            if max(positions) >= len(own):
                raise ValueError(
                    f"Layer {path!r} has no weights after loading. Give its model a `build` "
                    "method that creates them, or convert again and use `load_weights`."
                )
            centres = [own[position] for position in positions]
            if self.tfp:
                distributions.append(TfpDistribution(centres, path, self.tfp, learnt[number]))
                continue
            distributions.append(
                WeightDistribution(
                    centres,
                    path,
                    self.distribution,
                    self.scale_grid,
                    subspace_dimension=dimensions[number],
                    inherits=self.inherits,
                    learns_scale=learnt[number],
                )
            )
        return distributions
