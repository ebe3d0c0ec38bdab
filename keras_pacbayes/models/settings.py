"""How a stochastic model was set up."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras

from keras_pacbayes._backend import keras_private
from keras_pacbayes.data.reading.forms import InputForm
from keras_pacbayes.forward.runner import Runner
from keras_pacbayes.layers.stochastic import Stochastic
from keras_pacbayes.models.fitting.footprints import RecentFootprints
from keras_pacbayes.models.hub.generating import TextGenerator
from keras_pacbayes.models.hub.preprocessor_digest import preprocessor_digest
from keras_pacbayes.network import graph
from keras_pacbayes.network.inputs import input_form
from keras_pacbayes.network.outputs import OutputInfo
from keras_pacbayes.weights.distribution import WeightDistribution
from keras_pacbayes.weights.tfp.distribution import TfpDistribution


class ChosenWeights(NamedTuple):
    """Weights of the layer at `number` in `layers_of`, by position among its own weights.

    A hand-built `Stochastic` layer has no positions: it brings its own distribution.
    """

    number: int
    path: str
    positions: Sequence[int]


class Settings:
    """Plain data, kept apart because Keras would track and save a model's lists.

    Attributes:
        subspace: for each choice, its subspace's dimension or 0. Empty stands for all 0.
        learnt_scales: for each choice, whether its prior's scale trains. Empty stands for none.
        tfp: the arguments `prior` and `posterior`, as `tfp_settings` gives them.
        inherits: whether the prior is an earlier posterior.
        runners: those that training has needed so far.
        footprints: of the arrays that `fit` was given last.
        generator: what `generate` has needed so far.
    """

    def __init__(
        self,
        choices: Sequence[Sequence[Any]],
        distribution: str,
        scale_grid: Sequence[float],
        train_batch_norm: bool,
        outputs: Sequence[Sequence[Any]] | None,
        subspace: Sequence[int],
        inherits: bool,
        learnt_scales: Sequence[bool],
        tfp: dict[str, Any] | None,
    ) -> None:
        self.choices = [ChosenWeights(*choice) for choice in choices]
        self.distribution = distribution
        self.scale_grid = tuple(scale_grid)
        self.train_batch_norm = train_batch_norm
        self.outputs = [OutputInfo(*output) for output in outputs] if outputs else None
        self.subspace = tuple(subspace)
        self.inherits = inherits
        self.tfp = tfp
        self.learnt_scales = tuple(learnt_scales)
        self.rows_are_recorded = False
        self.runners: dict[str, Runner] = {}
        self.footprints = RecentFootprints()
        self.generator = TextGenerator()
        self._forms: dict[tuple[bool, str], InputForm] = {}

    def input_form(self, network: keras.Model, with_preprocessor: bool) -> InputForm:
        """It is kept while a Task's preprocessor stays the same, since that is slow to trace."""
        case = (with_preprocessor, preprocessor_digest(network))
        if case not in self._forms:
            self._forms = {case: input_form(network, with_preprocessor)}
        return self._forms[case]

    def config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {
            "choices": [[index, path, list(at)] for index, path, at in self.choices],
            "distribution": self.distribution,
            "scale_grid": list(self.scale_grid),
            "train_batch_norm": self.train_batch_norm,
            "outputs": self.outputs and [list(output) for output in self.outputs],
            "subspace": list(self.subspace),
            "inherits": self.inherits,
            "tfp": self.tfp,
            "learnt_scales": list(self.learnt_scales),
        }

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
