"""The `verify` and `report` commands."""

import argparse
from pathlib import Path
from typing import Any

import keras_pacbayes as kpb
from keras_pacbayes._support import storage
from keras_pacbayes._support.text import wrapped
from keras_pacbayes.bounds.held_out import TRANSFERS
from keras_pacbayes.certificates import statement
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.metrics import wording
from keras_pacbayes.certificates.metrics.result import load_result
from keras_pacbayes.certificates.scope import PREDICTIONS, kind_named
from keras_pacbayes.certificates.verification import Verification
from keras_pacbayes.cli import files, messages, outcomes, table_data
from keras_pacbayes.cli.data import Data, Wanted
from keras_pacbayes.guarantees.verifying import check_files, verify


def run(options: argparse.Namespace) -> None:
    found = _verified(options)
    result = found.certificate
    print(statement.summary(result) if isinstance(result, Certificate) else wording.summary(result))
    print(wrapped(kind_named(result.predictor).description, "Predictor: "), found, sep="\n\n")
    outcomes.enforce(result, options.require or ())


def report(options: argparse.Namespace) -> None:
    out = options.out or options.certificate.with_suffix(".html")
    read = [options.certificate, options.model, options.data]
    outcomes.check_output(out, "--out", storage.REPORT, read)
    found, figures = _verified(options), {}
    result, required = found.certificate, options.require or ()
    if options.logs:
        marked = result if isinstance(result, Certificate) else None
        with messages.quietly("--logs"):
            from keras_pacbayes.diagnostics.training import plot_training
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
    outcomes.enforce(result, required)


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
