"""The Keras model that `make_stochastic` returns."""

import contextlib
import dataclasses
import functools
import inspect
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import keras
import numpy as np
from keras import ops
from rich.console import Console
from rich.table import Table
from rich.text import Text

from keras_pacbayes._files import digest
from keras_pacbayes._text import printable
from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import backend, copying, graph, keras_private, tasks
from keras_pacbayes.backend.adapters import Adapted
from keras_pacbayes.backend.copying import make_saveable, serialize_network
from keras_pacbayes.backend.graph import without_helpers
from keras_pacbayes.backend.inputs import input_form
from keras_pacbayes.backend.keras_private import built_layer
from keras_pacbayes.backend.outputs import OutputInfo, describe_outputs, has_signature
from keras_pacbayes.backend.reference import Result, run_with
from keras_pacbayes.backend.tensors import to_dense
from keras_pacbayes.data import fingerprints
from keras_pacbayes.data.classes import PADDING_LABEL
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.models import (
    digests,
    record,
    registered,  # noqa: F401
)
from keras_pacbayes.models.digests import network_weights, preprocessor_digest, with_preprocessor
from keras_pacbayes.models.distribution import NoiseStream, PriorLaw, WeightDistribution
from keras_pacbayes.models.fitting import (
    FedModel,
    RecentFootprints,
    TextGenerator,
    check_loss,
    feed_fit_arguments,
    inspect_training_data,
    warn_of_own_training,
    with_loss_scaling,
    with_our_callbacks,
)
from keras_pacbayes.models.layers import Stochastic
from keras_pacbayes.models.objective import BoundOwner, Companion, Draws, Handoff, ModelObjective
from keras_pacbayes.models.record import BoundState
from keras_pacbayes.models.rules import SHARDS
from keras_pacbayes.models.runner import Runner, TrainingRunners
from keras_pacbayes.models.tfp import TfpDistribution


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


@keras.saving.register_keras_serializable("keras_pacbayes")
class StochasticModel(BoundOwner, FedModel):
    """A network with a prior and a posterior over its weights. Create one with `make_stochastic`.

    `fit` and `evaluate` draw weights from the posterior. `predict` uses the posterior mean.
    Made from a keras-hub Task, it takes the same raw texts or images as the Task.

    Attributes:
        network: the prior's centre, an ordinary Keras model. It must never be trained or changed.
        distributions: one `WeightDistribution` per stochastic layer.
    """

    # Keras names the entries of a weights file after attributes: renaming one changes the format.
    def __init__(
        self,
        network: keras.Model,
        settings: Settings,
        seed: int | None = None,
        name: str | None = None,
        companion: Companion | None = None,
    ) -> None:
        super().__init__(name=name or f"stochastic_{network.name}", dtype="float32", autocast=False)
        self._settings = settings
        make_saveable(network)
        self.network = network
        self.distributions = settings.distributions_for(network)
        self.bound_state = companion.bound_state if companion else BoundState()
        self.noise = NoiseStream(seed)
        self.record = (
            companion.record if companion else record.Record(copying.unsaved_weights(network))
        )
        self.handoff = Handoff()
        self.shards = 4
        self.sampling = SHARDS
        self._runners = TrainingRunners()
        self._footprints = RecentFootprints()
        self._generator = TextGenerator()
        self._optimizer_is_named = self._rows_are_recorded = False
        self.built = True

    # The network is frozen by these four, not by its flags, which its owner may reset or share.
    @property
    def trainable_variables(self) -> list[keras.Variable]:
        owners: list[keras.Layer] = (
            [*self.distributions, self.bound_state] if self.trainable else []
        )
        return [variable for owner in owners for variable in owner.trainable_variables]

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        return self.trainable_variables

    @property
    def non_trainable_variables(self) -> list[keras.Variable]:
        trainable = set(map(id, self.trainable_variables))
        return [variable for variable in self.variables if id(variable) not in trainable]

    @property
    def non_trainable_weights(self) -> list[keras.Variable]:
        trainable = set(map(id, self.trainable_variables))
        return [weight for weight in self.weights if id(weight) not in trainable]

    @property
    def output_names(self) -> list[str]:
        return self.network.output_names

    def centres(self) -> list[keras.Variable]:
        """The network's variables that are drawn."""
        return [centre for each in self.distributions for centre in each.centres()]

    def means(self) -> list[Tensor]:
        """The posterior mean, in the order of `centres`."""
        return [mean for each in self.distributions for mean in each.means()]

    def digest(self) -> str:
        """Identifies the prior and the posterior."""
        frozen = [value for _, value in digests.frozen_digests(self.network, self.distributions)]
        posterior = [weight.numpy() for each in self.distributions for weight in each.weights]
        weights = digest([*frozen, *posterior])
        if not self.record.facts.preprocessor:
            return weights
        return with_preprocessor(weights, self.network)

    def is_as_converted(self) -> bool:
        """Whether the prior, all frozen weights and what users' layers compute are unchanged."""
        now, facts = digests.frozen_digests(self.network, self.distributions), self.record.facts
        is_same = [value for _, value in now] == facts.digests
        is_same &= preprocessor_digest(self.network) == facts.preprocessor
        return is_same and has_signature(self.network, facts.signature)

    def live_statistics(self) -> list[keras.Variable]:
        """The BatchNormalization statistics that training updates: none, unless asked for."""
        if not self._settings.train_batch_norm:
            return []
        norms = graph.layers_in(self.network, keras.layers.BatchNormalization)
        return [each for norm in norms for each in (norm.moving_mean, norm.moving_variance)]

    def describe_outputs(self, sample: Nest | None = None) -> list[OutputInfo] | None:
        """What is known of the outputs. Real inputs settle what made-up ones could not."""
        known = self._settings.outputs
        if sample is not None and (not known or any(o.from_logits is None for o in known)):
            self._settings.outputs = describe_outputs(self.network, sample)
        return self._settings.outputs

    def input_form(self) -> InputForm:
        known = self.record
        form = self._settings.input_form(self.network, bool(known.facts.preprocessor))
        own = fingerprints.layout(dict.fromkeys(form.names, 0)) if form.names else ""
        # Format 1 also fingerprinted the entries of a dict that the model does not take.
        layouts = (*known.prior_rows.layouts, *known.used_rows.layouts)
        if any(layout.startswith(fingerprints.KEYED) and layout != own for layout in layouts):
            return dataclasses.replace(form, names=())
        return form

    def set_sampling(self, sampling: str, shards: int) -> None:
        self.sampling, self.shards = sampling, shards

    def draws_for(self, outputs: Nest) -> Draws | None:
        return self.handoff.draws

    def successor(self, network: keras.Model, seed: int | None) -> "StochasticModel":
        """A model of the same form around a copy of the network, ready to inherit a prior."""
        form = dataclasses.replace(self._settings, scale_grid=(), learnt_scales=(), inherits=True)
        return StochasticModel(network, form, seed)

    def call(self, inputs: Nest, training: bool = False) -> Nest:
        inputs = to_dense(inputs)
        if training or self.handoff.evaluating:
            return self._call_with_draws(inputs, bool(training))
        self.handoff.draws = None
        network, means = self.network, list(zip(self.centres(), self.means(), strict=True))
        if isinstance(network, Adapted) and network.rounds_when_merged:  # As `export` has it.
            network, means = network.base, [*network.merged(means, ops)]
        return run_with(network, means, inputs).outputs

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The `generate` of a keras-hub `CausalLM`, with its sampler, at the posterior mean."""
        means = list(zip(self.centres(), self.means(), strict=True))
        return self._generator.task_with(self.network, means).generate(*args, **kwargs)

    def _call_with_draws(self, inputs: Nest, training: bool) -> Nest:
        if training and not self._rows_are_recorded:
            self.record.facts.unseen_training = True
        live = self.live_statistics() if training else []
        network, distributions, shards = self.network, self.distributions, self.shards
        runner = self._runners.get(
            network, distributions, inputs, self.sampling, shards, bool(live)
        )
        keys = self.noise.next_keys(2 * len(distributions) + 1)
        prior_keys, network_key = keys[len(distributions) :], keys[-1]
        posteriors = runner.posteriors()
        drawn = runner.draw(posteriors, keys, shards)

        def run(x: Nest) -> Result:
            return runner.run_batch(drawn, x, network_key, training=training, updatable=live)

        def run_prior() -> Result:
            whole, priors = Runner(network, distributions), [*map(PriorLaw, distributions)]
            return whole.run_batch(whole.draw(priors, prior_keys, shards), inputs, network_key)

        result = run(inputs)
        for statistic, value in zip(live, result.updates, strict=True):
            statistic.assign(value)
        kl, positions = sum(each.kl() for each in posteriors), self.bound_state.positions()
        self.handoff.draws = Draws(
            drawn.log_ratios, kl, positions, result.masks, training, run_prior, inputs, run
        )
        return result.with_masks()

    def compile(
        self, optimizer: Any = "rmsprop", loss: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        check_loss(loss, loss_weights=args[0] if args else kwargs.get("loss_weights"))
        if isinstance(loss, ModelObjective):
            loss.attach(self)
        warn_of_own_training(self.network)
        self._optimizer_is_named = isinstance(optimizer, str)
        optimizer = keras.optimizers.get(optimizer)
        if kwargs.get("auto_scale_loss", True):
            optimizer = with_loss_scaling(optimizer, self.network)
        super().compile(optimizer, loss, *args, **kwargs)
        self.bound_state.prior_risk_totals.assign(np.zeros(2, np.float32))
        if self.optimizer and not self.optimizer.built:  # Or `load_weights` would skip its state.
            self.optimizer.build(self.trainable_variables)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))

    def compute_loss(
        self,
        x: Nest = None,
        y: Nest = None,
        y_pred: Nest = None,
        sample_weight: Nest = None,
        training: bool = True,
    ) -> Tensor:
        """The objective alone: a regulariser's penalty is no part of the bound."""
        try:
            if not isinstance(self.loss, ModelObjective):
                # Without a gradient for lambda and xi, Keras would warn that a loss is missing.
                unused = 0 * sum(
                    variable.value for variable in self.bound_state.trainable_variables
                )
                return super().compute_loss(x, y, y_pred, sample_weight, training) + unused
            if self.handoff.draws is None:
                y_pred = self._call_with_draws(to_dense(x), training=False)
            if tasks.is_language_model(self.network) and sample_weight is not None:
                # The logged error and the prior's risk are unweighted, and must skip padding too.
                y = ops.where(sample_weight > 0, y, PADDING_LABEL)
            return self.loss(y, y_pred, sample_weight)
        finally:
            self.handoff.draws = None

    def test_step(self, *args: Any) -> Any:
        with keras_private.shadow([(self.handoff, "evaluating", True)]):
            return super().test_step(*args)

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """`keras.Model.fit`, after checking the data and recording which rows it holds."""
        call = inspect.signature(super().fit).bind(*args, **kwargs)
        given = call.arguments
        sets = feed_fit_arguments(given, self.input_form())
        with (
            self._training_on(sets),
            with_our_callbacks(given.get("callbacks"), self._optimizer_to_settle()) as callbacks,
        ):
            given["callbacks"] = callbacks
            history = super().fit(*call.args, **call.kwargs)
        if isinstance(self.loss, ModelObjective):
            self.loss.review()
        return history

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self.bound_state.validating():
            return super().evaluate(x, *args, **kwargs)

    def train_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        self.record.facts.unseen_training = True
        return super().train_on_batch(x, y, sample_weight, *args, **kwargs)

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        # Inside `fit` this restores an epoch. Elsewhere the weights may have trained on anything.
        self.record.facts.unseen_training |= not self._rows_are_recorded
        super().set_weights(weights)

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        if any(each.learns_scale for each in self.distributions):
            self._follow_scales_of_file(functools.partial(super().load_weights, *args, **kwargs))
        super().load_weights(*args, **kwargs)

    def _follow_scales_of_file(self, load: Callable[[], None]) -> None:
        """The file says which scales train, and so which slots the optimizer must have."""
        variables, optimizer = len(self.trainable_variables), getattr(self, "optimizer", None)
        with keras_private.shadow([(self, "optimizer", None)]):
            load()
        self._settings.learnt_scales = tuple(each.learns_scale for each in self.distributions)
        if optimizer and len(self.trainable_variables) < variables:
            self.optimizer = type(optimizer).from_config(optimizer.get_config())
            self.optimizer.build(self.trainable_variables)
            self.train_function = self.test_function = self.predict_function = None

    def _optimizer_to_settle(self) -> keras.Optimizer | None:
        has_learnt_scales = any(each.learns_scale for each in self.distributions)
        if self._optimizer_is_named and has_learnt_scales and isinstance(self.loss, ModelObjective):
            return self.optimizer
        return None

    @contextlib.contextmanager
    def _training_on(self, sets: Sequence[tuple[Any, Any]]) -> Iterator[None]:
        loss = getattr(self, "loss", None)
        label_check = loss.label_check if isinstance(loss, ModelObjective) else None
        form = self.input_form()
        sources = [inspect_training_data(self.network, form, x, y, label_check) for x, y in sets]
        footprints = [self._footprints.of(each) for each in sources if each is not None]
        self.record.facts.unseen_training |= None in sources or backend.trains_on_others_rows()
        for footprint in footprints:
            self.record.used_rows = self.record.used_rows.merged(footprint)
        with keras_private.shadow([(self, "_rows_are_recorded", True)]):
            yield

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """Only with an `input_signature`, and then it writes the posterior mean."""
        call = inspect.signature(super().export).bind(filepath, *args, **kwargs)
        if call.arguments.get("input_signature") is None:
            raise ValueError(
                "A stochastic model is not the network that a certificate covers. Certify with "
                '`predictor="draw"`, and call `kpb.export(model, certificate).export(path)`.'
            )
        return super().export(filepath, *args, **kwargs)

    def summary(
        self, line_length: int | None = None, print_fn: Callable[[str], Any] = print, **_: Any
    ) -> None:
        """Prints each layer's state, number of weights, prior scale and KL."""
        console = Console(width=line_length or 120, color_system=None)
        with console.capture() as captured:
            console.print(summary_table(self.network, self.distributions, self.live_statistics()))
        print_fn(captured.get().rstrip())

    def get_config(self) -> dict[str, Any]:
        return {
            "format_version": record.FORMAT_VERSION,
            "name": self.name,
            "network": serialize_network(self.network),
            "keras_lora": copying.settings(self.network),
            **self._settings.config(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "StochasticModel":
        config = dict(config)
        record.check_format_version(version := config.pop("format_version"))
        network = built_layer(config.pop("network"), custom_objects)
        copying.restore(network, config.pop("keras_lora", ()))
        if version == 1:
            config["choices"] = without_helpers(network, config["choices"])
        name = config.pop("name", None)
        return cls(network, Settings(**config), name=name)

    def get_build_config(self) -> None:
        """The constructor builds everything."""


def summary_table(
    network: keras.Model,
    distributions: Sequence[WeightDistribution],
    live: Sequence[keras.Variable],
) -> Table:
    """`live` are the BatchNormalization statistics that training updates."""
    table = Table(box=None, header_style="bold")
    table.add_column("Layer", overflow="fold")
    table.add_column("State")
    for heading in ("Stochastic", "Frozen", "Prior scale", "KL (nats)"):
        table.add_column(heading, justify="right", no_wrap=True)
    stochastic = {id(centre) for each in distributions for centre in each.centres()}
    by_path = {each.layer_path: each for each in distributions}
    updated = set(map(id, live))
    total_frozen, total_kl = 0, 0.0
    for part, weights in network_weights(network):
        frozen = sum(math.prod(w.shape) for w in weights if id(w) not in stochastic)
        total_frozen += frozen
        name = Text(printable(part.path))
        note = ", live statistics" if any(id(w) in updated for w in weights) else ""
        if each := by_path.get(part.path):
            kl = each.kl_estimate()
            total_kl += kl
            figures = (f"{each.size:,}", f"{frozen:,}", f"{each.prior_scale:.3g}", f"{kl:,.2f}")
            table.add_row(name, each.family_name + note, *figures)
        elif frozen:
            table.add_row(name, "frozen" + note, "0", f"{frozen:,}", "", "")
    size = sum(each.size for each in distributions)
    table.add_row("Total", "", f"{size:,}", f"{total_frozen:,}", "", f"{total_kl:,.2f}")
    return table
