"""What `certify`, `verify` and `report` do and write, and when they say no."""

import argparse
import contextlib
import dataclasses
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras_pacbayes as kpb
from keras_pacbayes import _files as files
from keras_pacbayes._text import printable, wrapped
from keras_pacbayes.bounds.held_out import TRANSFERS
from keras_pacbayes.certificates import certificate as single
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.evidence import PREDICTIONS, describe_files, kind_named
from keras_pacbayes.certificates.metrics import result as metrics
from keras_pacbayes.certificates.metrics.requirements import judge, max_risk, parse_all
from keras_pacbayes.certificates.metrics.result import Result, load_result
from keras_pacbayes.certificates.verification import Verification
from keras_pacbayes.cli import tables
from keras_pacbayes.cli.commands import FailedError, quietly
from keras_pacbayes.cli.opening import Inputs, Paths, Wanted
from keras_pacbayes.guarantees.verifying import check_files, verify
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.classification import ZeroOne
from keras_pacbayes.losses.regression import SquaredError
from keras_pacbayes.losses.resolving import BY_NAME

_MOST_CLASSES = 10**6

_FOR_ALL = ("held_out", "prevalence", "delta", "attempts", "duplicates", "from_logits")
_FOR_METRICS = ("metrics", "slices", "baseline", "require", "classes")
_FOR_PAC_BAYES = ("method", "seed", "passes", "checkpoint", "votes", "unlabelled")

_ROW = re.compile(r"(?<=\bin )row (\d+(?:,\d{3})*)")
_OTHER_ROWS = re.compile("`(trained_on|unlabelled)`")


def run_certify(options: argparse.Namespace) -> None:
    loss = _loss(ZeroOne.name if options.loss is None else options.loss, options.threshold)
    required = parse_all(options.require or ())
    paths = _paths(options, has_model=options.data is not None)
    _check_options(options, paths, loss)
    slices = [*(options.slices or ()), *(each.column for each in required if each.column)]
    wanted = Wanted(options, slices, options.class_names or (), is_certified=True)
    inputs = Inputs(paths, wanted, for_metrics=bool(_given(options, _FOR_METRICS)))
    with _naming_rows(inputs.data.place):
        issued = _certified(options, inputs, loss, [each.metric for each in required])
    # What only the command knows joins the result here, and nowhere else.
    judgements = judge(issued, () if options.max_risk is None else max_risk(options.max_risk))
    result = dataclasses.replace(
        issued,
        cautions=[*issued.cautions, *inputs.cautions],
        assumptions=[*issued.assumptions, *inputs.data.assumptions],
        files=describe_files(paths),
        requirements={each.text: each.is_met for each in judgements},
    )
    try:  # A failure to print or to write must not lose the result both ways.
        print(result, end="\n\n", flush=True)
    finally:
        _save(result, options.out)

    remarks = []
    if isinstance(loss, SquaredError):
        remarks.append("The bound and --max-risk are squared errors, not their roots.")
    if options.export:
        remarks.append("Nothing was exported.")
    _enforce(result, on_failure=remarks)
    if options.export:
        exported = kpb.export(inputs.model, result)
        with files.replacing(options.export, ".keras") as draft:
            exported.save(draft)
        _note_written(options.export)


def run_verify(options: argparse.Namespace) -> None:
    found = _verified(options)
    result = found.certificate
    print(single.summary(result) if isinstance(result, Certificate) else metrics.summary(result))
    print(wrapped(kind_named(result.predictor).description, "Predictor: "), found, sep="\n\n")
    _enforce(result, options.require or ())


def run_report(options: argparse.Namespace) -> None:
    out = options.out or options.certificate.with_suffix(".html")
    _check_output(out, "--out", files.REPORT, [options.certificate, options.model, options.data])
    found, figures = _verified(options), {}
    result, required = found.certificate, options.require or ()
    if options.logs:
        marked = result if isinstance(result, Certificate) else None
        with quietly("--logs"):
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
    _note_written(out)
    _enforce(result, required)


def _paths(options: argparse.Namespace, has_model: bool) -> Paths:
    """The files to read, by what they are for. Without a model, MODEL names a table."""
    if not has_model:
        return {"data": options.model}
    roles = ("model", "data", "trained_on", "unlabelled", "baseline")
    return {role: Path(path) for role in roles if (path := vars(options).get(role))}


def _check_options(options: argparse.Namespace, paths: Paths, loss: BoundedLoss) -> None:
    _check_output(options.out, "--out", files.RESULT, paths.values())
    if options.baseline is None:
        _reject(options, ["baseline_threshold"], "needs --baseline")
    if options.export:
        if options.predictor not in ("draw", "mean") or options.export.suffix != ".keras":
            raise ValueError("--export needs --predictor draw or mean, and a .keras file.")
        _check_output(options.export, "--export", files.MODEL, [*paths.values(), options.out])
    if options.max_risk is not None and options.max_risk >= loss.scale(_MOST_CLASSES):
        raise ValueError("--max-risk is so high that no model could fail. For 2%, pass 0.02.")
    if _given(options, _FOR_METRICS):
        _reject(options, ("loss", *_FOR_PAC_BAYES), "does not apply to metrics")
        _reject(options, ["max_risk"], "is for one loss. Use --require 'error<=X'")
    if options.data:
        _reject(options, ["predictions"], "is for a table without a model")
    elif tables.is_table(options.model):
        _reject(options, ("x", "trained_on", "unlabelled"), "needs a model")
    else:
        raise ValueError("Name a model and its data, or one table of labels and predictions.")


def _given(options: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    """Those of the options that the user gave. The library has the defaults of the rest."""
    return {name: value for name in names if (value := vars(options)[name]) is not None}


def _reject(options: argparse.Namespace, names: Sequence[str], reason: str) -> None:
    for name in _given(options, names):
        raise ValueError(f"--{name.replace('_', '-')} {reason}.")


def _certified(
    options: argparse.Namespace, inputs: Inputs, loss: BoundedLoss, required: list[str]
) -> Result:
    """`required` are the metrics that --require names."""
    model, data, unlabelled, seen = inputs.model, inputs.data, inputs.unlabelled, inputs.trained_on
    common = {name: vars(options)[name] for name in _FOR_ALL}
    common["groups"] = data.groups
    common["trained_on"] = None if seen.x is None else (seen.x, seen.y, seen.groups)
    names = data.class_names or None
    if _given(options, _FOR_METRICS):
        return kpb.certify_metrics(
            model,
            data.x,
            data.y,
            options.metrics or required or "error",
            require=options.require or (),
            slices=data.slices,
            baseline=inputs.baseline,
            classes=options.classes,
            class_names=names,
            **_given(options, ("predictor", "threshold", "baseline_threshold")),
            **common,
        )
    if not inputs.is_stochastic:
        flags = ("predictor", "export", *_FOR_PAC_BAYES)
        _reject(options, flags, "needs a model from `make_stochastic`")
        return kpb.holdout_bound(model, data.x, data.y, loss=loss, class_names=names, **common)
    common |= _given(options, ("predictor", *_FOR_PAC_BAYES))
    common |= {"unlabelled": unlabelled.x, "unlabelled_groups": unlabelled.groups}
    return kpb.certify(model, data.x, data.y, loss=loss, verbose=sys.stderr.isatty(), **common)


@contextlib.contextmanager
def _naming_rows(place: Callable[[int], str] | None) -> Iterator[None]:
    """The library counts rows from 0, and a spreadsheet counts its titles too."""
    try:
        yield
    except ValueError as error:
        if place is None or _OTHER_ROWS.search(str(error)):
            raise
        raise ValueError(
            _ROW.sub(lambda row: place(int(row[1].replace(",", ""))), str(error))
        ) from error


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


def _verified(options: argparse.Namespace) -> Verification:
    result = load_result(options.certificate)
    is_table = result.predictor == PREDICTIONS.name and options.model
    if is_table and options.data:
        raise ValueError("The certificate is for stored predictions. Pass only their table.")
    if not is_table and options.baseline and not options.data:
        raise ValueError("--baseline can only be checked with the model and the data.")
    answers = () if isinstance(result, Certificate) else result.answers
    slices = [answer.column for answer in answers if answer.column]
    wanted = Wanted(options, slices, result.class_names, is_certified=False)
    if result.method in TRANSFERS:
        wanted = wanted.without_labels()
    paths = _paths(options, has_model=not is_table)
    inputs = Inputs(paths, wanted)
    data = inputs.data
    beside: dict[str, Any] = {"groups": data.groups, "slices": data.slices or None}
    found = verify(result, inputs.model, data.x, data.y, baseline=inputs.baseline, **beside)
    if not found:
        raise FailedError(" ".join(found.problems))
    check_files(found, paths)
    return found


def _enforce(result: Result, added: Sequence[str] = (), on_failure: Sequence[str] = ()) -> None:
    judgements = judge(result, added)
    for each in judgements:
        print(printable(f"{each.text}  {each.verdict}"))
    if failed := ", ".join(each.text for each in judgements if not each.is_met):
        sentences = [f"The certified bounds do not meet {failed}.", *on_failure]
        raise FailedError(" ".join(sentences))


def _check_output(path: Path, flag: str, kind: str, others: Iterable[Path | None]) -> None:
    if any(other and other.resolve() == path.resolve() for other in others):
        raise ValueError(f"{flag} would overwrite {path}, which this command uses. Choose another.")
    files.check_writable(path, flag, kind)


def _save(result: Result, path: Path) -> None:
    """A failure is put beside an earlier result, whose model may be the one that still ships."""
    if not all(result.requirements.values()) and _is_worth_keeping(path):
        print(f"Kept the earlier {printable(str(path))}, since this gate failed.")
        path = path.with_suffix(f".failed{path.suffix}")
    result.save(path)
    _note_written(path)


def _is_worth_keeping(path: Path) -> bool:
    if not (path.exists() and path.stat().st_size):
        return False
    try:
        return all(load_result(path).requirements.values())
    except ValueError:  # A newer release may have written it.
        return True


def _note_written(path: Path) -> None:
    print(f"Wrote {printable(str(path))}")
