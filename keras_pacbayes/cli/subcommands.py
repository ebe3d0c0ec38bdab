"""What each command does and writes, and when it says no."""

import argparse
import contextlib
import dataclasses
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import keras_pacbayes as kpb
from keras_pacbayes import _files as files
from keras_pacbayes._text import printable, some, wrapped
from keras_pacbayes.certificates import plans
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.evidence import (
    PREDICTIONS,
    Issued,
    describe_files,
    is_on_unlabelled,
    kind_named,
)
from keras_pacbayes.certificates.metrics.requirements import judge, max_risk, parse_all
from keras_pacbayes.certificates.metrics.result import CertifiedMetrics
from keras_pacbayes.certificates.results import Result, load_result, words_for
from keras_pacbayes.certificates.rules import KIND as RULE
from keras_pacbayes.certificates.sealed import Seal, sealed
from keras_pacbayes.certificates.verification import Verification
from keras_pacbayes.cli import label_sheets, tables
from keras_pacbayes.cli.arguments import parser
from keras_pacbayes.cli.commands import FailedError, quietly
from keras_pacbayes.cli.opening import Inputs, Paths, Wanted
from keras_pacbayes.cli.tries import ledger_for
from keras_pacbayes.data.classes import class_numbers
from keras_pacbayes.errors import CertificationError, TargetMissedError
from keras_pacbayes.guarantees.verifying import check_files, slices_of, verify
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.classification import ZeroOne
from keras_pacbayes.losses.regression import SquaredError
from keras_pacbayes.losses.resolving import BY_NAME

_MOST_CLASSES = 10**6

_FOR_ALL = ("held_out", "prevalence", "delta", "attempts", "duplicates", "from_logits")
_FOR_METRICS = ("metrics", "slices", "baseline", "require", "classes")
_FOR_PAC_BAYES = ("method", "seed", "passes", "checkpoint", "votes", "unlabelled")

_ASKED = ("max_risk", "baseline_threshold", "class_names", "groups")

_ROW = re.compile(r"(?<=\bin )row (\d+(?:,\d{3})*)")
_OTHER_ROWS = re.compile("`(trained_on|unlabelled)`")


def run_certify(options: argparse.Namespace) -> None:
    if options.model.suffix == ".json" and files.kind_of(options.model) == plans.KIND:
        _certify_plan(options)
        return
    loss = _loss(ZeroOne.name if options.loss is None else options.loss, options.threshold)
    required = parse_all(options.require or ())
    paths = _paths(options, has_model=options.data is not None)
    _check_options(options, paths, loss)
    slices = [*(options.slices or ()), *(each.column for each in required if each.column)]
    wanted = Wanted(options, slices, options.class_names or (), is_certified=True)
    inputs = Inputs(paths, wanted, for_metrics=bool(_given(options, _FOR_METRICS)))
    seal = options.sealed and Seal(*options.sealed)
    if seal and inputs.is_stochastic:
        raise ValueError("--sealed is for a finished model. Pass what `export` returns.")
    # Under a seal each question is a try. Otherwise each way of deciding is.
    settings = [getattr(loss, "threshold", 0.5), options.seed]
    if seal:
        settings += [loss, *(vars(options)[name] for name in (*_FOR_ALL, *_FOR_METRICS, *_ASKED))]
    ledger = ledger_for(options, inputs, paths, settings, seal)
    ledger.check()
    options.attempts *= seal.attempts if seal else 1
    with _naming_rows(inputs.data.place), _without_figures() if seal else contextlib.nullcontext():
        issued = _certified(options, inputs, loss, [each.metric for each in required])
    judgements = judge(issued, () if options.max_risk is None else max_risk(options.max_risk))
    verdicts = {each.text: each.is_met for each in judgements}
    judged = dataclasses.replace(_with_inputs(issued, inputs, paths), requirements=verdicts)
    has_passed = all(verdicts.values())
    result: Result = ledger.with_earlier_tries(judged)
    if seal:  # A verdict is shown only once it is on record.
        result = sealed(judged, seal, ledger.record(has_passed))
    try:
        ledger.record(has_passed)
    finally:
        _show_and_save(result, options.out)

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


def run_threshold(options: argparse.Namespace) -> None:
    column = parse_all(options.require)[0].column
    options.slices = [*dict.fromkeys([*(options.slices or ()), *filter(None, [column])])]
    _make_rule(options, kpb.choose_threshold, require=options.require)


def run_sets(options: argparse.Namespace) -> None:
    _make_rule(options, kpb.prediction_sets, coverage=options.coverage, per_class=options.per_class)


def run_plan(options: argparse.Namespace) -> None:
    paths, sheet = _paths(options, options.data is not None), options.out.with_suffix(".csv")
    _check_files(options, paths, plans.KIND)
    if sheet.exists() or sheet == options.out:
        raise ValueError(f"{sheet} may hold labels already, so it is kept. Choose another --out.")
    if paths["data"].is_dir():
        raise ValueError("A plan names rows by their number. Save the images as a .npz file.")
    guessed = [options.guess] if options.guess else []
    wanted = Wanted(options, guessed, options.class_names or (), is_certified=True)
    inputs = Inputs(paths, wanted.without_labels(), for_metrics=True)
    data = inputs.data
    with _naming_rows(data.place):
        plan = kpb.plan_labels(
            inputs.model,
            data.x,
            options.budget,
            guess=class_numbers(np.asarray(data.slices[options.guess]), ()) if guessed else None,
            baseline=inputs.baseline,
            class_names=data.class_names or None,
            **_given(options, ("target", "seed", "threshold", "baseline_threshold")),
            **_common(options, inputs),
        )
    plans.amended(plan, lambda blank: _with_inputs(blank, inputs, paths)).save(options.out)
    label_sheets.write_sheet(sheet, plan.rows, data.shown)
    _note_written(options.out)
    _note_written(sheet)
    steps = (
        f"Fill in the column {label_sheets.LABEL!r} of its {len(plan.rows):,} rows"
        f"{', from the top' if options.target is not None else ''}, with "
        f"{some(plan.class_names, 20)}. Then run: keras-pacbayes certify {options.out} {sheet}"
    )
    print(printable(steps))


def run_verify(options: argparse.Namespace) -> None:
    found = _verified(options)
    result = found.certificate
    print(words_for(result).summary(result))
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


def _certify_plan(options: argparse.Namespace) -> None:
    defaults = vars(parser().parse_args(["certify", "plan.json"]))
    free = ("model", "data", "out", "y", "max_gb", "max_risk")
    fixed = [
        name
        for name, value in vars(options).items()
        if name not in free and value != defaults[name]
    ]
    _reject(options, fixed, "does not apply here: the plan has fixed everything")
    if options.data is None:
        raise ValueError("Name the plan, and then the table of labels that was written with it.")
    _check_output(options.out, "--out", files.RESULT, [options.model, options.data])
    plan = plans.LabelPlan.load(options.model)
    labels, places = label_sheets.read_sheet(options.data, plan.rows, options)
    with _naming_rows(places.__getitem__):
        result = plan.certify(labels)
    has_target, limit = bool(result.requirements), options.max_risk
    if limit is not None and (has_target or isinstance(result, CertifiedMetrics)):
        raise ValueError("--max-risk does not apply to this plan. Set its limit with --target.")
    verdicts = {
        each.text: each.is_met for each in judge(result, () if limit is None else max_risk(limit))
    }
    read = describe_files({"plan": options.model, "labels": options.data})
    result = dataclasses.replace(result, requirements=verdicts, files=result.files | read)
    _show_and_save(result, options.out)
    left = len(plan.rows) - int(result.terms["labels"])
    _enforce(
        result, on_failure=[f"Go on: {left:,} rows of the plan are left to label."] * bool(left)
    )


def _make_rule(options: argparse.Namespace, make: Callable[..., Any], **aim: Any) -> None:
    paths = _paths(options, has_model=options.data is not None)
    _check_files(options, paths, RULE)
    wanted = Wanted(options, options.slices or (), options.class_names or (), is_certified=True)
    inputs = Inputs(paths, wanted, for_metrics=True)
    data, same_model = inputs.data, ledger_for(options, inputs, paths, [0.5, None], None)
    ledger = same_model.asking((aim, options.slices))
    ledger.check()
    common = {"slices": data.slices or None, "class_names": data.class_names or None}
    with _naming_rows(data.place):
        try:
            rule = make(inputs.model, data.x, data.y, **aim, **common, **_common(options, inputs))
        except TargetMissedError as error:
            same_model.asking((aim, options.slices), is_missed=True).record(False)
            raise FailedError(str(error)) from None
    ledger.record(True)
    result = ledger.with_earlier_tries(_with_inputs(rule.guarantee, inputs, paths))
    _show_and_save(result, options.out)


def _with_inputs(result: Issued, inputs: Inputs, paths: Paths) -> Issued:
    """What only the command knows joins a result here, and nowhere else."""
    return dataclasses.replace(
        result,
        cautions=[*result.cautions, *inputs.cautions],
        assumptions=[*result.assumptions, *inputs.data.assumptions],
        files=describe_files(paths),
    )


def _show_and_save(result: Result, path: Path) -> None:
    try:  # A failure to print or to write must not lose the result both ways.
        print(result, end="\n\n", flush=True)
    finally:
        _save(result, path)


def _paths(options: argparse.Namespace, has_model: bool) -> Paths:
    """The files to read, by what they are for. Without a model, MODEL names a table."""
    if not has_model:
        return {"data": options.model}
    roles = ("model", "data", "trained_on", "unlabelled", "baseline")
    return {role: Path(path) for role in roles if (path := vars(options).get(role))}


def _check_options(options: argparse.Namespace, paths: Paths, loss: BoundedLoss) -> None:
    _check_files(options, paths, files.RESULT)
    if options.sealed and not options.require and options.max_risk is None:
        raise ValueError("--sealed shows only a verdict, so it needs --require or --max-risk.")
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


def _check_files(options: argparse.Namespace, paths: Paths, kind: str) -> None:
    _check_output(options.out, "--out", kind, [*paths.values(), vars(options).get("tries")])
    if options.data:
        _reject(options, ["predictions"], "is for a table without a model")
    elif tables.is_table(options.model):
        _reject(options, ("x", "trained_on", "unlabelled"), "needs a model")
    else:
        raise ValueError("Name a model and its data, or one table of labels and predictions.")


def _given(options: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    """Those of the options that the user gave. The library has the defaults of the rest."""
    return {name: value for name in names if (value := vars(options).get(name)) is not None}


def _reject(options: argparse.Namespace, names: Sequence[str], reason: str) -> None:
    for name in _given(options, names):
        raise ValueError(f"--{name.replace('_', '-')} {reason}.")


def _common(options: argparse.Namespace, inputs: Inputs) -> dict[str, Any]:
    """The arguments that every guarantee takes."""
    seen = inputs.trained_on
    trained_on = None if seen.x is None else (seen.x, seen.y, seen.groups)
    return {**_given(options, _FOR_ALL), "groups": inputs.data.groups, "trained_on": trained_on}


def _certified(
    options: argparse.Namespace, inputs: Inputs, loss: BoundedLoss, required: list[str]
) -> Certificate | CertifiedMetrics:
    """`required` are the metrics that --require names."""
    model, data, unlabelled = inputs.model, inputs.data, inputs.unlabelled
    common, names = _common(options, inputs), data.class_names or None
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


@contextlib.contextmanager
def _without_figures() -> Iterator[None]:
    """A refusal may quote what it measured."""
    try:
        yield
    except CertificationError as error:
        raise CertificationError(re.sub(r"[\d.]+%", "a sealed share", str(error))) from None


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
    wanted = Wanted(options, slices_of(result), result.class_names, is_certified=False)
    if is_on_unlabelled(result):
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
