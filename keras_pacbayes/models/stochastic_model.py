"""The Keras model that `make_stochastic` returns."""

import inspect
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import keras
from keras import ops
from rich.console import Console
from rich.table import Table
from rich.text import Text

from keras_pacbayes._files import digest
from keras_pacbayes._text import printable
from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import bases, copying, graph, keras_private, tasks
from keras_pacbayes.backend.adapters import Adapted, merged_into_base
from keras_pacbayes.backend.feeding import preprocessed_batch
from keras_pacbayes.backend.inputs import input_form
from keras_pacbayes.backend.outputs import OutputInfo, describe_outputs, has_signature
from keras_pacbayes.backend.reference import Result, run_with
from keras_pacbayes.backend.tensors import to_dense
from keras_pacbayes.data import fingerprints
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.models import digests, fitting, record, registered  # noqa: F401
from keras_pacbayes.models.distribution import NoiseStream, WeightDistribution
from keras_pacbayes.models.layers import Stochastic
from keras_pacbayes.models.objective import Companion, Draws, Handoff
from keras_pacbayes.models.rules import SHARDS
from keras_pacbayes.models.runner import TrainingRunners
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
        scales_per_unit: for each choice, whether its units share a scale. Empty stands for none.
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
    scales_per_unit: Sequence[bool] = ()

    def __post_init__(self) -> None:
        self.choices = [choice[:3] for choice in self.choices]
        self.outputs = [OutputInfo(*output) for output in self.outputs or ()] or None
        self._forms: dict[tuple[bool, str], InputForm] = {}

    def input_form(self, network: keras.Model, with_preprocessor: bool) -> InputForm:
        """It is kept while a Task's preprocessor stays the same, since that is slow to trace."""
        case = (with_preprocessor, digests.preprocessor_digest(network))
        if case not in self._forms:
            self._forms = {case: input_form(network, with_preprocessor)}
        return self._forms[case]

    def distributions_for(self, network: keras.Model) -> list[WeightDistribution]:
        layers = graph.layers_of(network)
        dimensions = self.subspace or [0] * len(self.choices)
        learnt = self.learnt_scales or [False] * len(self.choices)
        per_unit = self.scales_per_unit or [False] * len(self.choices)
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
            options: dict[str, Any] = {"learns_scale": learnt[number]}
            if self.tfp:
                distributions.append(TfpDistribution(centres, path, self.tfp, **options))
                continue
            options |= {"scale_grid": self.scale_grid, "subspace_dimension": dimensions[number]}
            options |= {"inherits": self.inherits, "scale_per_unit": per_unit[number]}
            distributions.append(WeightDistribution(centres, path, self.distribution, **options))
        return distributions


@keras.saving.register_keras_serializable("keras_pacbayes")
class StochasticModel(bases.Model):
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
        """With a `companion` it is a view of `network`, and has no variable of its own."""
        super().__init__(name=name or f"stochastic_{network.name}", dtype="float32", autocast=False)
        self._settings = settings
        copying.make_saveable(network)
        self.network = network
        self.distributions = settings.distributions_for(network)
        self.bound_state = companion.bound_state if companion else record.BoundState()
        self.noise = (
            graph.layers_in(network, Stochastic)[0].noise if companion else NoiseStream(seed)
        )
        self.record = (
            companion.record if companion else record.Record(copying.unsaved_weights(network))
        )
        self.handoff = Handoff()
        self.shards = 4
        self.sampling = SHARDS
        self._runners = TrainingRunners()
        self._task_copy = keras_private.Untracked([])
        self.is_fitting = False
        self.built = True
        fitting.Trainer(self, self)

    # The network is frozen by these four, not by its flags, which its owner may reset or share.
    @property
    def trainable_variables(self) -> list[keras.Variable]:
        owners: list[keras.Layer] = [*self.distributions, self.bound_state]
        return [v for owner in owners for v in owner.trainable_variables] if self.trainable else []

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

    @property
    def has_new_layers(self) -> bool:
        """Whether some layer has everything to learn, and its prior's scale is left to training."""
        is_untrained = self.record.facts.source == "untrained"
        return any(e.learns_scale or (e.scale_grid and is_untrained) for e in self.distributions)

    def kl(self) -> float:
        """KL(posterior || prior) in nats, summed in float64 over distinct weights."""
        return math.fsum(each.exact_kl() for each in self.distributions)

    def log_priors(self) -> float:
        """Log of the number of priors that this one may have been picked from."""
        grids, facts = (each.prior_count for each in self.distributions), self.record.facts
        return math.log(facts.candidates) + sum(map(math.log, grids)) + facts.scaler_price

    def stochastic_size(self) -> int:
        return sum(each.size for each in self.distributions)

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
        return digests.with_preprocessor(weights, self.network)

    def posterior_digest(self) -> str:
        return digest([v.numpy() for each in self.distributions for v in each.trainable_variables])

    def has_unseen_training(self) -> bool:
        """Whether the posterior may owe something to rows that its record lacks."""
        facts = self.record.facts
        if facts.unseen_training or facts.posterior:
            return facts.unseen_training or facts.posterior != self.posterior_digest()
        return not self.record.used_rows.rows and any(e.has_moved for e in self.distributions)

    def is_as_converted(self) -> bool:
        """Whether the prior, all frozen weights and what users' layers compute are unchanged."""
        now, facts = digests.frozen_digests(self.network, self.distributions), self.record.facts
        is_same = [value for _, value in now] == facts.digests
        is_same &= digests.preprocessor_digest(self.network) == facts.preprocessor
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
            return replace(form, names=())
        return form

    def successor(self, network: keras.Model, seed: int | None) -> "StochasticModel":
        """A model of the same form around a copy of the network, ready to inherit a prior."""
        form = replace(self._settings, scale_grid=(), learnt_scales=(), scales_per_unit=())
        return StochasticModel(network, replace(form, inherits=True), seed)

    def call(self, inputs: Nest, training: bool = False) -> Nest:
        """At the posterior mean. In training, its `Trainer` goes to `call_with_draws` instead."""
        network, means = self.network, list(zip(self.centres(), self.means(), strict=True))
        if isinstance(network, Adapted) and network.rounds_when_merged:  # As `export` has it.
            network, means = network.base, [*network.merged(means, ops)]
        return run_with(network, means, to_dense(inputs)).outputs

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The `generate` of a keras-hub `CausalLM`, with its sampler, at the posterior mean."""
        if not tasks.is_language_model(self.network):
            raise ValueError(
                f"Only a keras-hub `CausalLM` can generate, and {self.network.name!r} is none. Use "
                "`predict`."
            )
        means = list(zip(self.centres(), self.means(), strict=True))
        task, weights = merged_into_base(self.network, means)
        # A Task reads its variables directly, so the mean goes into a copy of it. That is kept,
        # because making and tracing it takes far longer than a text.
        if not self._task_copy.items:
            self._task_copy.items = (copying.faithful_copy(task, None),)
        (copy,) = self._task_copy.items
        copying.assign_to_copy(task, copy, weights)
        copy.preprocessor = task.preprocessor
        if getattr(task, "sampler", copy.sampler) is not copy.sampler:
            copy.compile(sampler=task.sampler)
        return copy.generate(*args, **kwargs)

    def call_with_draws(self, inputs: Nest, training: bool) -> Nest:
        """Runs each shard of a batch with its own draw, and leaves the rest for the loss."""
        inputs = to_dense(inputs)
        if training and not self.is_fitting:
            self.record.facts.unseen_training = True
        live = self.live_statistics() if training else []
        network, distributions, shards = self.network, self.distributions, self.shards
        runner = self._runners.get(
            network, distributions, inputs, self.sampling, shards, bool(live)
        )
        keys = self.noise.next_keys(len(distributions) + 1)
        drawn, kl = runner.draw_posteriors(keys, shards)

        def run(x: Nest) -> Result:
            return runner.run_batch(drawn, x, keys[-1], training=training, updatable=live)

        result = run(inputs)
        for statistic, value in zip(live, result.updates, strict=True):
            statistic.assign(value)
        positions = self.bound_state.positions()
        self.handoff.draws = Draws(
            drawn.log_ratios, kl, positions, result.masks, training, inputs, run
        )
        return result.with_masks()

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return fitting.call_fed(self.input_form(), super().predict, x, *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        return super().predict_on_batch(preprocessed_batch(x, None, None, self.input_form())[0])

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
            console.print(_summary_table(self))
        print_fn(captured.get().rstrip())

    def get_config(self) -> dict[str, Any]:
        settings = replace(  # A weights file may have changed these.
            self._settings,
            learnt_scales=[each.learns_scale for each in self.distributions],
            scales_per_unit=[each.scale_per_unit for each in self.distributions],
        )
        return {
            "format_version": record.FORMAT_VERSION,
            "name": self.name,
            "network": copying.serialize_network(self.network),
            "keras_lora": copying.lora_settings(self.network),
            **json.loads(json.dumps(asdict(settings))),  # With lists for tuples.
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "StochasticModel":
        config = dict(config)
        record.check_format_version(version := config.pop("format_version"))
        network = keras_private.built_layer(config.pop("network"), custom_objects)
        copying.restore_lora(network, config.pop("keras_lora", ()))
        if version == 1:
            config["choices"] = graph.without_helpers(network, config["choices"])
        name = config.pop("name", None)
        return cls(network, Settings(**config), name=name)

    def get_build_config(self) -> None:
        """The constructor builds everything."""


def _summary_table(model: StochasticModel) -> Table:
    table = Table(box=None, header_style="bold")
    table.add_column("Layer", overflow="fold")
    table.add_column("State")
    for heading in ("Stochastic", "Frozen", "Prior scale", "KL (nats)"):
        table.add_column(heading, justify="right", no_wrap=True)
    stochastic, updated = set(map(id, model.centres())), set(map(id, model.live_statistics()))
    by_path = {each.layer_path: each for each in model.distributions}
    total_frozen, total_kl = 0, 0.0
    for part, weights in digests.network_weights(model.network):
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
    size = model.stochastic_size()
    table.add_row("Total", "", f"{size:,}", f"{total_frozen:,}", "", f"{total_kl:,.2f}")
    return table
