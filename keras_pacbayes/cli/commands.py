"""What `verify` and `report` do, and how failures are told."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from keras_pacbayes._support.text import first_cause, printable, wrapped
from keras_pacbayes.certificates import statement
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certificates.metrics import wording
from keras_pacbayes.certificates.metrics.result import Result, load_result
from keras_pacbayes.certification.verification import Verification
from keras_pacbayes.certification.verifying import verify
from keras_pacbayes.cli import certifying, csv_data, files, outcomes
from keras_pacbayes.cli.data import Data, Wanted
from keras_pacbayes.diagnostics.report import write_report
from keras_pacbayes.diagnostics.training import plot_training
from keras_pacbayes.models.artefacts.stored import StoredPredictions
from keras_pacbayes.proofs.held_out import transfer
from keras_pacbayes_command.arguments import parser

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = parser().parse_args(argv)
        with warnings.catch_warnings(action="ignore"):
            commands = {"certify": certifying.run, "verify": _verify, "report": _report}
            commands[options.command](options)
    except KeyboardInterrupt:
        return INTERRUPTED
    except outcomes.FailedError as error:
        return _tell(str(error), FAILED)
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        return _tell(reason, BAD_INPUT)
    except ValueError as error:
        return _tell(str(error), BAD_INPUT)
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
    read = [options.model, options.data, options.named_model, options.named_data]
    outcomes.check_output(out, "--out", [options.certificate, *read])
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
    model, data = _model_and_data(options, result)
    for caution in data.cautions:
        outcomes.warn(caution)
    found = verify(result, model, data.x, data.y, groups=data.groups)
    if not found:
        raise outcomes.FailedError(" ".join(found.problems))
    return found


def _model_and_data(options: argparse.Namespace, result: Result) -> tuple[Any, Data]:
    if (options.model and options.named_model) or (options.data and options.named_data):
        raise ValueError("Name the model and the data once each, by position or by flag.")
    model_path, data_path = options.model or options.named_model, options.data or options.named_data
    answers = () if isinstance(result, Certificate) else result.answers
    slices = list(dict.fromkeys(answer.column for answer in answers if answer.column))
    wanted = Wanted.of(options, slices, result.class_names)
    if result.predictor == StoredPredictions.kind and (path := data_path or model_path):
        if model_path and data_path:
            raise ValueError("The certificate is for stored predictions. Pass only their CSV file.")
        columns = options.predictions or ["prediction"]
        stored, _, data = csv_data.read_predictions(path, columns, None, wanted)
        return stored, data
    if data_path and not model_path:
        raise ValueError("The data can only be checked with the model. Pass --model too.")
    model = files.load_model(model_path, options) if model_path else None
    if result.method in transfer.TITLES:
        wanted = wanted.without_labels()
    return model, files.load_data(data_path, model, wanted, options.max_gb) if data_path else Data()
