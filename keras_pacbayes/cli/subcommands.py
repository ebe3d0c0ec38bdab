"""What `certify`, `verify` and `report` do and write, and when they say no."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras_pacbayes as kpb
from keras_pacbayes._files import MODEL, REPORT, RESULT, check_writable, replacing
from keras_pacbayes._text import printable, wrapped
from keras_pacbayes.bounds.held_out import TRANSFERS
from keras_pacbayes.certificates import statement
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.evidence import with_files
from keras_pacbayes.certificates.metrics import wording
from keras_pacbayes.certificates.metrics.requirements import (
    judge,
    max_risk,
    parse_all,
    with_requirements,
)
from keras_pacbayes.certificates.metrics.result import Result, load_result
from keras_pacbayes.certificates.scope import PREDICTIONS, kind_named
from keras_pacbayes.certificates.verification import Verification
from keras_pacbayes.cli import arguments, files, messages, table_data, tables
from keras_pacbayes.cli.data import ID_REMEDY, Data, Wanted
from keras_pacbayes.cli.messages import FailedError, note_written
from keras_pacbayes.data.columns import refuse_shared_sources
from keras_pacbayes.guarantees.classes import declared_names
from keras_pacbayes.guarantees.verifying import check_files, verify
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.classification import ZeroOne
from keras_pacbayes.losses.regression import SquaredError
from keras_pacbayes.losses.resolving import BY_NAME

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


def run_certify(options: argparse.Namespace) -> None:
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
        save(result, options.out)

    try:
        enforce(result)
    except messages.FailedError as error:
        raise messages.FailedError(" ".join([str(error), *_on_failure(options, loss)])) from None
    if options.export:
        exported = kpb.export(inputs.model, result)
        with replacing(options.export, ".keras") as draft:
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
    check_output(options.out, "--out", RESULT, read)
    if options.baseline is None:
        arguments.reject(options, ["baseline_threshold"], "needs --baseline")
    if options.export:
        if options.predictor not in ("draw", "mean") or options.export.suffix != ".keras":
            raise ValueError("--export needs --predictor draw or mean, and a .keras file.")
        check_output(options.export, "--export", MODEL, [*read, options.out])
    if options.max_risk is not None and options.max_risk >= loss.scale(_MOST_CLASSES):
        raise ValueError("--max-risk is so high that no model could fail. For 2%, pass 0.02.")
    if wants_metrics:
        arguments.reject(options, ("loss", *_FOR_PAC_BAYES), "does not apply to metrics")
        arguments.reject(options, ["max_risk"], "is for one loss. Use --require 'error<=X'")


def _read(options: argparse.Namespace, slices: list[str], wants_metrics: bool) -> Inputs:
    if options.data is None:
        if not tables.is_table(options.model):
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


def run_verify(options: argparse.Namespace) -> None:
    found = _verified(options)
    result = found.certificate
    print(statement.summary(result) if isinstance(result, Certificate) else wording.summary(result))
    print(wrapped(kind_named(result.predictor).description, "Predictor: "), found, sep="\n\n")
    enforce(result, options.require or ())


def run_report(options: argparse.Namespace) -> None:
    out = options.out or options.certificate.with_suffix(".html")
    read = [options.certificate, options.model, options.data]
    check_output(out, "--out", REPORT, read)
    found, figures = _verified(options), {}
    result, required = found.certificate, options.require or ()
    if options.logs:
        marked = result if isinstance(result, Certificate) else None
        with messages.quietly("--logs"):
            from keras_pacbayes.certificates.training_plot import plot_training
        figures["Training, by epoch."] = plot_training(options.logs, marked)
    kpb.write_report(
        result,
        out,
        title=options.title,
        notes=options.notes,
        figures=figures,
        verification=found,
        require=required,
    )
    messages.note_written(out)
    enforce(result, required)


def _verified(options: argparse.Namespace) -> Verification:
    result = load_result(options.certificate)
    answers = () if isinstance(result, Certificate) else result.answers
    slices = list(dict.fromkeys(answer.column for answer in answers if answer.column))
    wanted = Wanted.of(options, slices, result.class_names)
    if result.method in TRANSFERS:
        wanted = wanted.without_labels()

    paths: dict[str, Path | None]
    model: Any = None
    baseline: Any = None
    data = Data()
    if result.predictor == PREDICTIONS.name and options.model:
        if options.data:
            raise ValueError("The certificate is for stored predictions. Pass only their table.")
        paths = {"data": options.model}
        model, baseline, data = table_data.read_predictions(
            options.model, options.predictions, options.baseline, wanted
        )
    else:
        if options.baseline and not options.data:
            raise ValueError("--baseline can only be checked with the model and the data.")
        old = Path(options.baseline) if options.baseline else None
        paths = {"model": options.model, "data": options.data, "baseline": old}
        opened, other = (
            files.open_model(path, options) if path else None for path in (options.model, old)
        )
        model, baseline = opened and opened.model, other and other.model
        if opened and options.data:
            data = files.load_data(options.data, opened, wanted, other)
    for caution in data.cautions:
        messages.warn(caution)
    found = verify(
        result,
        model,
        data.x,
        data.y,
        groups=data.groups,
        slices=data.slices or None,
        baseline=baseline,
    )
    if not found:
        raise messages.FailedError(" ".join(found.problems))
    check_files(found, paths)
    return found


def enforce(result: Result, added: Sequence[str] = ()) -> None:
    judgements = judge(result, added)
    for each in judgements:
        print(printable(f"{each.text}  {each.verdict}"))
    if failed := [each.text for each in judgements if not each.is_met]:
        raise FailedError(f"The certified bounds do not meet {', '.join(failed)}.")


def check_output(path: Path, flag: str, kind: str, others: Sequence[Path | None]) -> None:
    if any(other and other.resolve() == path.resolve() for other in others):
        raise ValueError(f"{flag} would overwrite {path}, which this command uses. Choose another.")
    check_writable(path, flag, kind)


def save(result: Result, path: Path) -> None:
    """A failure is put beside an earlier result, whose model may be the one that still ships."""
    if _has_failed(result) and _is_worth_keeping(path):
        print(f"Kept the earlier {printable(str(path))}, since this gate failed.")
        path = path.with_suffix(f".failed{path.suffix}")
    result.save(path)
    note_written(path)


def _has_failed(result: Result) -> bool:
    return not all(result.requirements.values())


def _is_worth_keeping(path: Path) -> bool:
    if not (path.exists() and path.stat().st_size):
        return False
    try:
        return not _has_failed(load_result(path))
    except ValueError:  # A newer release may have written it.
        return True
