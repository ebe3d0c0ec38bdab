"""What `verify` and `report` do, and how failures are told."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_pacbayes._support import storage
from keras_pacbayes._support.text import first_cause, printable, wrapped
from keras_pacbayes.certificates import statement
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.metrics import wording
from keras_pacbayes.certificates.metrics.result import load_result
from keras_pacbayes.certification.verification import Verification
from keras_pacbayes.certification.verifying import check_files, verify
from keras_pacbayes.cli import certifying, files, outcomes, table_data
from keras_pacbayes.cli.data import Data, Wanted
from keras_pacbayes.diagnostics.report import write_report
from keras_pacbayes.diagnostics.training import plot_training
from keras_pacbayes.models.artefacts.stored import StoredPredictions
from keras_pacbayes.proofs.held_out import transfer
from keras_pacbayes_command.arguments import parser

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A console may lack the letters of a name.
            stream.reconfigure(errors="backslashreplace")
    options = argparse.Namespace()
    try:
        options = parser().parse_args(argv)
        with warnings.catch_warnings(action="ignore"):
            commands = {"certify": certifying.run, "verify": _verify, "report": _report}
            commands[options.command](options)
    except KeyboardInterrupt:
        return INTERRUPTED
    except outcomes.FailedError as error:
        return _tell(outcomes.with_flags(str(error), options), FAILED)
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        return _tell(reason, BAD_INPUT)
    except ValueError as error:
        return _tell(outcomes.with_flags(str(error), options), BAD_INPUT)
    except Exception as error:  # A model from a file can fail in any way once it runs.
        return _tell(f"{type(error).__name__}: {first_cause(error)}", BAD_INPUT)
    return 0


def _tell(message: str, status: int) -> int:
    print(f"keras-pacbayes: error: {printable(' '.join(message.split()))}", file=sys.stderr)
    return status


def _verify(options: argparse.Namespace) -> None:
    found = _verified(options)
    result = found.certificate
    print(statement.summary(result) if isinstance(result, Certificate) else wording.summary(result))
    print(wrapped(statement.covered(result), "Predictor: "), found, sep="\n\n")
    outcomes.enforce(result, options.require or ())


def _report(options: argparse.Namespace) -> None:
    out = options.out or options.certificate.with_suffix(".html")
    read = [options.certificate, options.model, options.data]
    outcomes.check_output(out, "--out", storage.REPORT, read)
    found, figures = _verified(options), {}
    result, required = found.certificate, options.require or ()
    if options.logs:
        marked = result if isinstance(result, Certificate) else None
        figures["Training, by epoch."] = plot_training(options.logs, marked)
    write_report(
        result,
        out,
        title=options.title,
        notes=options.notes,
        figures=figures,
        verification=found,
        require=required,
    )
    outcomes.note_written(out)
    outcomes.enforce(result, required)


def _verified(options: argparse.Namespace) -> Verification:
    result = load_result(options.certificate)
    answers = () if isinstance(result, Certificate) else result.answers
    slices = list(dict.fromkeys(answer.column for answer in answers if answer.column))
    wanted = Wanted.of(options, slices, result.class_names)
    if result.method in transfer.TITLES:
        wanted = wanted.without_labels()

    paths: dict[str, Path | None]
    model: Any = None
    baseline: Any = None
    data = Data()
    if result.predictor == StoredPredictions.kind and options.model:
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
        model = files.load_model(options.model, options) if options.model else None
        baseline = files.load_model(old, options) if old else None
        if options.data:
            data = files.load_data(options.data, model, wanted, baseline)
    for caution in data.cautions:
        outcomes.warn(caution)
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
        raise outcomes.FailedError(" ".join(found.problems))
    check_files(found, paths)
    return found
