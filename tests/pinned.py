"""Seeded results and the public surface, as a refactoring must leave them.

`python tests/pinned.py` writes those of the current back end into tests/fixtures/pinned. Run it
only for a change that is meant to move a figure, and read the diff.
"""

import argparse
import dataclasses
import inspect
import json
from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np
from keras import layers
from support import compiled, mlp

import keras_pacbayes as kpb
from keras_pacbayes import callbacks, chernoff, losses
from keras_pacbayes.cli.arguments import parser
from keras_pacbayes.models.stochastic_model import StochasticModel

FOLDER = Path(__file__).parent / "fixtures" / "pinned"
METHODS = ("kl", "mixture", "catoni", "mcallester", "localized", "localized-bernstein", "chernoff")
# Users read these and never make one, so the manual leaves their arguments out.
RULES = (kpb.ThresholdRule, kpb.PredictionSets, kpb.LabelPlan)
NEVER_MADE = (
    "CertifiedMetrics",
    "ThresholdRule",
    "PredictionSets",
    "LabelPlan",
    "layers.WeightDistribution",
)


def pattern(shape, start=0):
    """Values in [-1, 1) that no random generator or rounding has a part in."""
    numbers = start + np.arange(1, np.prod(shape, dtype=int) + 1)
    return (numbers * numbers * 7919 % 4093 / 2048 - 1).reshape(shape).astype("float32")


def rows(count=120, start=0):
    x = pattern((count, 4), start)
    return x, (x[:, :3] + pattern((count, 3), start + 7) / 4).argmax(axis=1)


X, Y = rows()
FRESH = rows(200, 1000)


def network(*hidden, classes=3):
    net = mlp(*hidden, classes=classes)
    for weight in net.trainable_weights:
        rest = np.eye(*weight.shape) if len(weight.shape) == 2 else 0
        weight.assign(rest + pattern(weight.shape) / 8)
    return net


def moved(model):
    for each in model.distributions:
        for number, variable in enumerate(each.trainable_variables):
            variable.assign(pattern(variable.shape, number) / 32)
    return model


def model(*hidden, classes=3, **options):
    options = {"prior_source": "pretrained", "prior_scale": 0.125, "seed": 0, **options}
    return moved(kpb.make_stochastic(network(*hidden, classes=classes), **options))


def convolution():
    return [layers.Reshape((4, 1)), layers.Conv1D(1, 1), layers.Flatten()]


def certified(stochastic=None, x=X, y=Y, **options):
    passes = None if options.get("predictor") == "draw" else 3
    return kpb.certify(stochastic or model(), x, y, passes=passes, verbose=False, **options)


def regression(**options):
    return certified(model(classes=1), X, X[:, 0], method="chernoff", **options)


def after_a_stage(method):
    first = model()
    previous = certified(first, *FRESH, delta=0.02)
    return certified(moved(kpb.next_stage(first, seed=0)), previous=previous, method=method)


def after_a_holdout():
    stochastic = model()
    return certified(stochastic, previous=kpb.holdout_bound(stochastic, *FRESH, delta=0.02))


def with_repeats():
    twice = np.tile(np.arange(100), 2)[:150]
    prior_rows = tuple(np.concatenate([a, a[:20]]) for a in FRESH)
    stochastic = model(prior_source=None, prior_data=prior_rows)
    return certified(stochastic, X[twice], Y[twice], method="localized")


def adapted():
    net = network(layers.Dense(4, "tanh"), layers.Dense(4, name="query"))
    stochastic = kpb.add_lora(net, 2, prior_source="pretrained", prior_scale=0.03125, seed=0)
    return certified(moved(stochastic))


def trained(*hidden, **options):
    stochastic = compiled(model(*hidden), len(Y), **{"objective": "localized", **options})
    history = stochastic.fit(X, Y, batch_size=40, shuffle=False, verbose=0)
    return {"loss": history.history["loss"][0], "kl": stochastic.kl()}


def in_one_call(**options):
    """Training rounds differently on each machine, and the weights seed the Monte Carlo step."""
    options = {"epochs": 2, "verbose": False, **options}
    _, found = kpb.fit_and_certify(network(), *rows(300), "pretrained", **options)
    return {"n": found.n, "data": found.digests["data"], "log_priors": found.terms["log_priors"]}


SQUARED = losses.SquaredError(-2, 2)
UNBOUNDED = losses.Unbounded("squared_error")
CASES = {
    **{f"gibbs, {name}": lambda name=name: certified(method=name) for name in METHODS},
    **{
        f"vote, {name}": lambda name=name: certified(method=name, predictor="vote")
        for name in METHODS[:-1]
    },
    **{
        f"mean, {name}": lambda name=name: certified(
            method=name, predictor="mean", unlabelled=FRESH[0], held_out=True
        )
        for name in METHODS[:-1]
    },
    **{
        f"draw, {name}": lambda name=name: certified(method=name, predictor="draw")
        for name in ("kl", "mixture", "chernoff")
    },
    "recursive, kl": lambda: after_a_stage("kl"),
    "recursive, mixture": lambda: after_a_stage("mixture"),
    "recursive, from a hold-out bound": after_a_holdout,
    "two moments": lambda: regression(loss=SQUARED),
    "two moments, draw": lambda: regression(loss=SQUARED, predictor="draw"),
    "second moment": lambda: regression(loss=UNBOUNDED, cumulant=chernoff.SecondMoment(1.0)),
    "input gradient": lambda: regression(
        loss=SQUARED, cumulant=chernoff.EmpiricalInputGradient(1.0, 1.0, largest=100.0)
    ),
    "input gradient, draw": lambda: regression(
        loss=UNBOUNDED, cumulant=chernoff.EmpiricalInputGradient(1.0, 1.0), predictor="draw"
    ),
    "custom cumulant": lambda: regression(
        loss=UNBOUNDED, cumulant=chernoff.Custom(lambda _, lam: lam * lam), predictor="draw"
    ),
    "hold-out, network": lambda: kpb.holdout_bound(network(), X, Y, attempts=2),
    "hold-out, prior": lambda: kpb.holdout_bound(model(prior_candidates=3), X, Y),
    "hold-out, mean": lambda: kpb.holdout_bound(
        model(), X, Y, predictor="mean", loss="brier", held_out=True
    ),
    "transfer": lambda: kpb.transfer(
        kpb.holdout_bound(network(), X, Y, delta=0.02),
        network(),
        network(layers.Dense(4)),
        FRESH[0],
        held_out=True,
    ),
    "metrics": lambda: kpb.certify_metrics(
        network(),
        X,
        Y,
        ["error", "f1", "auc"],
        slices={"odd": np.arange(120) % 2},
        classes=[0],
        held_out=True,
    ),
    "metrics, trained": lambda: kpb.certify_metrics(model(), X, Y, "balanced_accuracy"),
    "per class": lambda: kpb.certify_per_class(model(), X, Y, passes=3, verbose=False)[1],
    "groups": lambda: certified(groups=np.arange(120) ** 2 // 300, seed=4, attempts=3),
    "repeats": with_repeats,
    "attack": lambda: certified(attack=kpb.PGD(0.0625, steps=2)),
    "attack, draw": lambda: certified(attack=kpb.PGD(0.0625, steps=2), predictor="draw"),
    "laplace": lambda: certified(model(distribution="laplace", prior_scale_grid=[0.125, 0.25])),
    "convolution": lambda: certified(model(*convolution())),
    "frozen start": lambda: certified(model(layers.Dense(4, "tanh"), layers="head")),
    "adapters": adapted,
    "rule for an error": lambda: (
        kpb.SelectiveClassifier.for_error(
            model(), *FRESH, error=0.4, draws=4, held_out=True
        ).guarantee
    ),
    "estimate": lambda: kpb.estimate(model(), X, Y),
    "cumulant estimate": lambda: chernoff.estimate(model(), X, Y, loss="brier", draws=2),
    "predictions": lambda: {"first": kpb.sample_predictions(model(), X[:1], 2, seed=0).tolist()},
    "training, shards": lambda: trained(*convolution(), layers.Dense(64), layers.Dense(64)),
    "training, the Phi form": lambda: trained(layers.Dense(8), objective="localized-phi"),
    "training, local": lambda: trained(sampling="local", objective="kl"),
    "training, whole weights": lambda: trained(objective="algorithm1"),
    "training, a pass for each shard": lambda: trained(*convolution(), shards=20),
    "one call": in_one_call,
    "one call, split": lambda: in_one_call(prior_fraction=0.4, groups=np.arange(300) // 2),
}


def result(case):
    keras.utils.set_random_seed(0)
    found = CASES[case]()
    if isinstance(found, dict):
        return found
    fields = json.loads(json.dumps({**dataclasses.asdict(found), "text": str(found)}))
    for name in ("versions", "date", "loss_counts"):
        fields.pop(name, None)
    fields.get("digests", {}).pop("previous", None)  # It covers the versions.
    return fields


def arguments_of(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def public_callables():
    """Those that docs/reference.md shows."""
    found = {}
    for namespace in (kpb, callbacks, chernoff, losses, kpb.layers, kpb.diagnostics, kpb.theory):
        prefix = f"{namespace.__name__}.".removeprefix("keras_pacbayes.")
        found |= {prefix + name: getattr(namespace, name) for name in namespace.__all__}
    for kind in (
        kpb.Certificate,
        kpb.CertifiedMetrics,
        kpb.SelectiveClassifier,
        kpb.DriftMonitor,
        *RULES,
    ):
        for name, member in inspect.getmembers(kind):
            if not (name.startswith("_") or hasattr(Mapping, name) or name == "class_count"):
                found[f"{kind.__name__}.{name}"] = getattr(member, "fget", member)
    return {
        name: thing for name, thing in found.items() if callable(thing) and name not in NEVER_MADE
    }


def public_surface():
    """The arguments of each public function, class and method, and each command's flags."""
    surface = {name: arguments_of(thing) for name, thing in public_callables().items()}
    for name in ("kl", "log_priors", "digest", "summary"):
        surface[f"StochasticModel.{name}"] = arguments_of(getattr(StochasticModel, name))
    (commands,) = (a for a in parser()._actions if isinstance(a, argparse._SubParsersAction))
    # These flags leave their defaults to `certify`.
    names = ("loss", "method", "predictor", "votes")
    left = {name: inspect.signature(kpb.certify).parameters[name].default for name in names}
    commands.choices["certify"].set_defaults(**left)
    for name, command in commands.choices.items():
        surface[f"command {name}"] = [
            [flag, "KEYWORD_ONLY" if action.option_strings else "POSITIONAL", repr(action.default)]
            for action in command._actions
            for flag in action.option_strings or [action.dest]
        ]
    return surface


def write(name, content):
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def read(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


if __name__ == "__main__":
    write("surface", public_surface())
    write(keras.backend.backend(), {case: result(case) for case in CASES})
