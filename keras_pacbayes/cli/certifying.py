"""The `certify` command."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras

from keras_pacbayes._support import storage
from keras_pacbayes._support.text import rounded_up
from keras_pacbayes.auditing.classes import names_for
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.metrics.requirements import MEAN, Requirement
from keras_pacbayes.certificates.metrics.result import Result
from keras_pacbayes.certification.certifying import certify
from keras_pacbayes.certification.exporting import export
from keras_pacbayes.certification.holdout import holdout_bound
from keras_pacbayes.certification.metrics.certifying import certify_metrics
from keras_pacbayes.cli import csv_data, files, outcomes
from keras_pacbayes.cli.data import Data, Wanted
from keras_pacbayes.data.reading.class_names import class_numbers
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.binding.resolving import BY_NAME
from keras_pacbayes.losses.classification import ZeroOne
from keras_pacbayes.losses.regression import SquaredError
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.predictors.fixed import Fixed
from keras_pacbayes.proofs.table import PREDICTORS
from keras_pacbayes_command import arguments

_MOST_CLASSES = 10**6

_FOR_METRICS = ("metrics", "slices", "baseline", "require", "classes")
_FOR_PAC_BAYES = ("method", "seed", "passes", "checkpoint", "votes", "unlabelled")


class Inputs(NamedTuple):
    """What the files hold."""

    model: keras.Model
    data: Data
    baseline: keras.Model | None = None
    unlabelled: Data = Data()
    trained_on: Data = Data()


def run(options: argparse.Namespace) -> None:
    loss = _loss(options.loss, options.threshold)
    requirements = [Requirement.parse(text) for text in options.require or ()]
    wants_metrics = bool(arguments.given(options, _FOR_METRICS))
    _check_options(options, loss, wants_metrics)
    slices = [*(options.slices or ()), *(each.column for each in requirements if each.column)]
    inputs = _read(options, list(dict.fromkeys(slices)))
    read = (inputs.data, inputs.unlabelled, inputs.trained_on)
    for caution in (cautions := [text for each in read for text in each.cautions]):
        outcomes.warn(caution)

    result: Result
    if wants_metrics:
        result = _metrics(options, inputs, loss, requirements)
    elif isinstance(inputs.model, StochasticModel):
        result = _pac_bayes(options, inputs, loss)
    else:
        result = _hold_out(options, inputs, loss)
    result = dataclasses.replace(
        result,
        cautions=[*result.cautions, *cautions],
        assumptions=[*result.assumptions, *inputs.data.assumptions],
    )
    print(result, end="\n\n", flush=True)  # First, so that a failed write loses nothing.
    result.save(options.out)
    outcomes.note_written(options.out)

    outcomes.enforce(result, options.require or ())
    if options.max_risk is not None and isinstance(result, Certificate):
        _enforce_max_risk(options, result, loss)
    if options.export:
        exported = export(inputs.model, result)
        with storage.replacing(options.export, ".keras") as draft:
            exported.save(draft)
        outcomes.note_written(options.export)


def _check_options(options: argparse.Namespace, loss: BoundedLoss, wants_metrics: bool) -> None:
    read = [options.model, options.data, options.unlabelled, options.trained_on]
    read.append(options.baseline and Path(options.baseline))
    outcomes.check_output(options.out, "--out", read)
    if options.export:
        is_fixed = issubclass(PREDICTORS[options.predictor], Fixed)
        if not is_fixed or options.export.suffix != ".keras":
            raise ValueError("--export needs --predictor draw or mean, and a .keras file.")
        outcomes.check_output(options.export, "--export", [*read, options.out])
    if options.max_risk is not None and options.max_risk >= loss.scale(_MOST_CLASSES):
        raise ValueError("--max-risk is so high that no model could fail. For 2%, pass 0.02.")
    if wants_metrics:
        arguments.reject(options, ("loss", *_FOR_PAC_BAYES), "does not apply to metrics")
        arguments.reject(options, ["max_risk"], "is for one loss. Use --require 'error<=X'")


def _read(options: argparse.Namespace, slices: list[str]) -> Inputs:
    if options.data is None:
        if not files.is_csv(options.model):
            raise ValueError(
                "Name a model and its data, or one CSV file of labels and predictions."
            )
        arguments.reject(options, ("x", "trained_on", "unlabelled"), "needs a model")
        wanted = Wanted.of(options, slices, options.class_names or ())
        columns = options.predictions or ["prediction"]
        stored, old, data = csv_data.read_predictions(
            options.model, columns, options.baseline, wanted
        )
        return Inputs(stored, data, old)

    arguments.reject(options, ["predictions"], "is for a CSV file without a model")
    model = files.load_model(options.model, options)
    baseline = files.load_model(Path(options.baseline), options) if options.baseline else None
    wanted = Wanted.of(options, slices, names_for(model, None, options.class_names))

    def without_labels(path: Path | None) -> Data:
        return (
            files.load_data(path, model, wanted.without_labels(), options.max_gb)
            if path
            else Data()
        )

    data = files.load_data(options.data, model, wanted, options.max_gb)
    return Inputs(
        model, data, baseline, *map(without_labels, (options.unlabelled, options.trained_on))
    )


def _common_arguments(options: argparse.Namespace, inputs: Inputs) -> dict[str, Any]:
    seen = inputs.trained_on
    return {
        "groups": inputs.data.groups,
        "trained_on": None if seen.x is None else (seen.x, None, seen.groups),
        "delta": options.delta,
        "attempts": options.attempts,
        "duplicates": options.duplicates,
        "from_logits": options.from_logits,
    }


def _metrics(
    options: argparse.Namespace, inputs: Inputs, loss: BoundedLoss, requirements: list[Requirement]
) -> Result:
    data, metrics = inputs.data, [*(options.metrics or ()), *(each.metric for each in requirements)]
    names = names_for(inputs.model, data.y, data.class_names or None)
    classes = _classes(options.classes or [], requirements, names)
    return certify_metrics(
        inputs.model,
        data.x,
        data.y,
        metrics or "error",
        slices=data.slices,
        baseline=inputs.baseline,
        classes=classes or None,
        class_names=data.class_names or None,
        threshold=vars(loss)["threshold"],
        predictor=options.predictor if arguments.given(options, ["predictor"]) else None,
        **_common_arguments(options, inputs),
    )


def _classes(
    listed: list[str], requirements: list[Requirement], names: Sequence[str]
) -> list[int | str]:
    """Those of --classes, or else those that the requirements name."""
    named = [
        each.label for each in requirements if each.label in names or each.label not in (None, MEAN)
    ]
    others = [each for each in requirements if each.is_per_class and each.label not in named]
    # One requirement's class must not change which classes another one is about.
    if others and not {*named} <= {*listed}:
        raise ValueError("Some requirements name a class and some do not. List all in --classes.")
    texts = [*listed, *filter(None, named)]
    return [int(text) if text.isdecimal() and text not in names else text for text in texts]


def _hold_out(options: argparse.Namespace, inputs: Inputs, loss: BoundedLoss) -> Result:
    flags = ("predictor", "export", *_FOR_PAC_BAYES)
    arguments.reject(options, flags, "needs a model from `make_stochastic`")
    data, common = inputs.data, _common_arguments(options, inputs)
    names = data.class_names or None
    return holdout_bound(inputs.model, data.x, data.y, loss=loss, class_names=names, **common)


def _pac_bayes(options: argparse.Namespace, inputs: Inputs, loss: BoundedLoss) -> Result:
    data = inputs.data
    return certify(
        inputs.model,
        data.x,
        class_numbers(data.y, data.class_names),
        loss=loss,
        unlabelled=inputs.unlabelled.x,
        unlabelled_groups=inputs.unlabelled.groups,
        verbose=sys.stderr.isatty(),
        method=options.method,
        predictor=options.predictor,
        seed=options.seed,
        passes=options.passes,
        votes=options.votes,
        checkpoint=options.checkpoint,
        **_common_arguments(options, inputs),
    )


def _enforce_max_risk(options: argparse.Namespace, found: Certificate, loss: BoundedLoss) -> None:
    if found.bound <= options.max_risk:
        return
    verdict = f"The bound, {rounded_up(found.bound)}, is above --max-risk {options.max_risk:g}."
    if isinstance(loss, SquaredError):
        verdict += " Both are squared errors, not their roots."
    raise outcomes.FailedError(f"{verdict} Nothing was exported." if options.export else verdict)


def _loss(text: str, threshold: float | None) -> BoundedLoss:
    if threshold is not None:
        if text != ZeroOne.name:
            raise ValueError("--threshold is for the error rate. Put it into the JSON of --loss.")
        return ZeroOne(threshold)
    try:
        settings = json.loads(text) if text.lstrip().startswith("{") else {"name": text}
        return BY_NAME[settings.pop("name")](**settings)
    except (json.JSONDecodeError, KeyError, TypeError):
        raise ValueError(
            "--loss must be a name, or for a loss with settings JSON such as "
            """'{"name": "squared_error", "low": 0, "high": 100}'. """
            f"The names are {', '.join(BY_NAME)}."
        ) from None
