"""The `certify` command."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras_pacbayes as kpb
from keras_pacbayes._support import storage
from keras_pacbayes.certificates.evidence import with_files
from keras_pacbayes.certificates.metrics.requirements import max_risk, parse_all, with_requirements
from keras_pacbayes.certificates.metrics.result import Result
from keras_pacbayes.cli import arguments, files, messages, outcomes, table_data, table_files
from keras_pacbayes.cli.data import ID_REMEDY, Data, Wanted
from keras_pacbayes.data.identifiers import refuse_shared_sources
from keras_pacbayes.guarantees.classes import declared_names
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.binding.resolving import BY_NAME
from keras_pacbayes.losses.classification import ZeroOne
from keras_pacbayes.losses.regression import SquaredError

_MOST_CLASSES = 10**6

_FOR_METRICS = ("metrics", "slices", "baseline", "require", "classes")
_FOR_PAC_BAYES = ("method", "seed", "passes", "checkpoint", "votes", "unlabelled")


class Inputs(NamedTuple):
    """What the files hold."""

    model: Any
    data: Data
    baseline: Any = None
    unlabelled: Data = Data()
    trained_on: Data = Data()
    is_stochastic: bool = False


def run(options: argparse.Namespace) -> None:
    loss = _loss(ZeroOne.name if options.loss is None else options.loss, options.threshold)
    requirements = parse_all(options.require or ())
    wants_metrics = bool(arguments.given(options, _FOR_METRICS))
    _check_options(options, loss, wants_metrics)
    slices = [*(options.slices or ()), *(each.column for each in requirements if each.column)]
    inputs = _read(options, list(dict.fromkeys(slices)), wants_metrics)
    read = (inputs.data, inputs.unlabelled, inputs.trained_on)
    refuse_shared_sources(inputs.data.spare, inputs.trained_on.spare, ID_REMEDY)
    for caution in (cautions := [text for each in read for text in each.cautions]):
        messages.warn(caution)

    result: Result
    with messages.naming_rows(inputs.data.place):
        if wants_metrics:
            result = _metrics(options, inputs)
        elif inputs.is_stochastic:
            result = _pac_bayes(options, inputs, loss)
        else:
            result = _hold_out(options, inputs, loss)
    result = dataclasses.replace(
        result,
        cautions=[*result.cautions, *cautions],
        assumptions=[*result.assumptions, *inputs.data.assumptions],
    )
    result = with_files(result, _paths(options))
    if options.max_risk is not None:
        result = with_requirements(result, max_risk(options.max_risk))
    try:  # A failure to print or to write must not lose the result both ways.
        print(result, end="\n\n", flush=True)
    finally:
        outcomes.save(result, options.out)

    try:
        outcomes.enforce(result)
    except messages.FailedError as error:
        raise messages.FailedError(" ".join([str(error), *_on_failure(options, loss)])) from None
    if options.export:
        exported = kpb.export(inputs.model, result)
        with storage.replacing(options.export, ".keras") as draft:
            exported.save(draft)
        messages.note_written(options.export)


def _on_failure(options: argparse.Namespace, loss: BoundedLoss) -> Iterator[str]:
    if isinstance(loss, SquaredError):
        yield "The bound and --max-risk are squared errors, not their roots."
    if options.export:
        yield "Nothing was exported."


def _paths(options: argparse.Namespace) -> dict[str, Path | None]:
    """The files that are read, by what they are for."""
    if options.data is None:
        return {"data": options.model}
    paths = {role: vars(options)[role] for role in ("model", "data", "trained_on", "unlabelled")}
    return {**paths, "baseline": Path(options.baseline) if options.baseline else None}


def _check_options(options: argparse.Namespace, loss: BoundedLoss, wants_metrics: bool) -> None:
    read = list(_paths(options).values())
    outcomes.check_output(options.out, "--out", storage.RESULT, read)
    if options.baseline is None:
        arguments.reject(options, ["baseline_threshold"], "needs --baseline")
    if options.export:
        if options.predictor not in ("draw", "mean") or options.export.suffix != ".keras":
            raise ValueError("--export needs --predictor draw or mean, and a .keras file.")
        outcomes.check_output(options.export, "--export", storage.MODEL, [*read, options.out])
    if options.max_risk is not None and options.max_risk >= loss.scale(_MOST_CLASSES):
        raise ValueError("--max-risk is so high that no model could fail. For 2%, pass 0.02.")
    if wants_metrics:
        arguments.reject(options, ("loss", *_FOR_PAC_BAYES), "does not apply to metrics")
        arguments.reject(options, ["max_risk"], "is for one loss. Use --require 'error<=X'")


def _read(options: argparse.Namespace, slices: list[str], wants_metrics: bool) -> Inputs:
    if options.data is None:
        if not table_files.is_table(options.model):
            raise ValueError("Name a model and its data, or one table of labels and predictions.")
        arguments.reject(options, ("x", "trained_on", "unlabelled"), "needs a model")
        wanted = Wanted.of(options, slices, options.class_names or ())
        stored, old, data = table_data.read_predictions(
            options.model, options.predictions, options.baseline, wanted
        )
        return Inputs(stored, data, old)

    arguments.reject(options, ["predictions"], "is for a table without a model")
    model = files.open_model(options.model, options)
    baseline = files.open_model(Path(options.baseline), options) if options.baseline else None
    wanted = Wanted.of(options, slices, declared_names(model.form, options.class_names))
    if model.is_stochastic and not (wants_metrics or model.form.classes):
        wanted = wanted._replace(as_positions=bool(wanted.class_names))

    def read(path: Path | None, wanted: Wanted) -> Data:
        return files.load_data(path, model, wanted, baseline) if path else Data()

    return Inputs(
        model.model,
        read(options.data, wanted),
        baseline and baseline.model,
        read(options.unlabelled, wanted.without_labels()),
        read(options.trained_on, wanted.for_training()),
        model.is_stochastic,
    )


def _common_arguments(options: argparse.Namespace, inputs: Inputs) -> dict[str, Any]:
    seen = inputs.trained_on
    same = ("held_out", "prevalence", "delta", "attempts", "duplicates", "from_logits")
    return {
        "groups": inputs.data.groups,
        "trained_on": None if seen.x is None else (seen.x, seen.y, seen.groups),
        **{name: vars(options)[name] for name in same},
    }


def _metrics(options: argparse.Namespace, inputs: Inputs) -> Result:
    required = [each.metric for each in parse_all(options.require or ())]
    return kpb.certify_metrics(
        inputs.model,
        inputs.data.x,
        inputs.data.y,
        options.metrics or required or "error",
        require=options.require or (),
        slices=inputs.data.slices,
        baseline=inputs.baseline,
        classes=options.classes,
        class_names=inputs.data.class_names or None,
        **arguments.given(options, ("predictor", "threshold", "baseline_threshold")),
        **_common_arguments(options, inputs),
    )


def _hold_out(options: argparse.Namespace, inputs: Inputs, loss: BoundedLoss) -> Result:
    flags = ("predictor", "export", *_FOR_PAC_BAYES)
    arguments.reject(options, flags, "needs a model from `make_stochastic`")
    data, common = inputs.data, _common_arguments(options, inputs)
    names = data.class_names or None
    return kpb.holdout_bound(inputs.model, data.x, data.y, loss=loss, class_names=names, **common)


def _pac_bayes(options: argparse.Namespace, inputs: Inputs, loss: BoundedLoss) -> Result:
    data = inputs.data
    return kpb.certify(
        inputs.model,
        data.x,
        data.y,
        loss=loss,
        unlabelled=inputs.unlabelled.x,
        unlabelled_groups=inputs.unlabelled.groups,
        verbose=sys.stderr.isatty(),
        **arguments.given(
            options, ("method", "predictor", "seed", "passes", "votes", "checkpoint")
        ),
        **_common_arguments(options, inputs),
    )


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
