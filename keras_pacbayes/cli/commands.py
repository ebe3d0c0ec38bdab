"""What `certify`, `verify` and `report` do, and how failures are told."""

import argparse
import dataclasses
import json
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from keras_pacbayes._support import storage
from keras_pacbayes._support.text import first_cause, printable, rounded_up, wrapped
from keras_pacbayes.certificates import statement
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.certification.certifying import certify
from keras_pacbayes.certification.exporting import export
from keras_pacbayes.certification.verification import Verification
from keras_pacbayes.certification.verifying import verify
from keras_pacbayes.cli import files
from keras_pacbayes.cli.arguments import parser
from keras_pacbayes.diagnostics.report import write_report
from keras_pacbayes.diagnostics.training import plot_training
from keras_pacbayes.losses.base import BoundedLoss
from keras_pacbayes.losses.binding.resolving import BY_NAME
from keras_pacbayes.losses.regression import SquaredError
from keras_pacbayes.predictors.fixed import Fixed
from keras_pacbayes.proofs.table import PREDICTORS

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

_MOST_CLASSES = 10**6


class _FailedError(Exception):
    """The files were read, and the answer is no."""


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = parser().parse_args(argv)
        with warnings.catch_warnings(action="ignore"):
            {"certify": _certify, "verify": _verify, "report": _report}[options.command](options)
    except KeyboardInterrupt:
        return INTERRUPTED
    except _FailedError as error:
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


def _certify(options: argparse.Namespace) -> None:
    read = [options.model, options.data, options.unlabelled, options.trained_on]
    _check_output(options.out, "--out", read)
    if options.export:
        if (
            not issubclass(PREDICTORS[options.predictor], Fixed)
            or options.export.suffix != ".keras"
        ):
            raise ValueError("--export needs --predictor draw or mean, and a .keras file.")
        _check_output(options.export, "--export", [*read, options.out])
    loss = _loss(options.loss)
    if options.max_risk is not None and options.max_risk >= loss.scale(_MOST_CLASSES):
        raise ValueError("--max-risk is so high that no model could fail. For 2%, pass 0.02.")
    model = files.load_model(options.model, options)
    data = files.load_data(options.data, model, options, labels=True)
    fresh, trained_on = (
        path and files.load_data(path, model, options, labels=False) for path in read[2:]
    )
    certificate = certify(
        model,
        data.x,
        data.y,
        groups=data.groups,
        loss=loss,
        unlabelled=fresh and fresh.x,
        unlabelled_groups=fresh and fresh.groups,
        trained_on=trained_on and (trained_on.x, trained_on.y, trained_on.groups),
        verbose=sys.stderr.isatty(),
        delta=options.delta,
        method=options.method,
        predictor=options.predictor,
        duplicates=options.duplicates,
        seed=options.seed,
        attempts=options.attempts,
        passes=options.passes,
        votes=options.votes,
        checkpoint=options.checkpoint,
    )
    unread = [text for each in (data, fresh, trained_on) if each for text in each.cautions]
    certificate = dataclasses.replace(certificate, cautions=[*certificate.cautions, *unread])
    print(certificate, end="\n\n", flush=True)  # First, so that a failed write loses nothing.
    certificate.save(options.out)
    print(f"Wrote {printable(str(options.out))}")
    if options.max_risk is not None and certificate.bound > options.max_risk:
        bound = rounded_up(certificate.bound)
        verdict = f"The bound, {bound}, is above --max-risk {options.max_risk:g}."
        if isinstance(loss, SquaredError):
            verdict += " Both are squared errors, not their roots."
        raise _FailedError(f"{verdict} Nothing was exported." if options.export else verdict)
    if options.export:
        exported = export(model, certificate)
        with storage.replacing(options.export, ".keras") as draft:
            exported.save(draft)
        print(f"Wrote {printable(str(options.export))}")


def _verify(options: argparse.Namespace) -> None:
    found = _verified(options)
    print(printable(statement.headline(found.certificate)))
    for text in statement.warnings(found.certificate):
        print(wrapped(text, ""))
    print(wrapped(statement.covered(found.certificate), "Predictor: "), found, sep="\n\n")


def _report(options: argparse.Namespace) -> None:
    out = options.out or options.certificate.with_suffix(".html")
    read = [options.model, options.data, options.named_model, options.named_data]
    _check_output(out, "--out", [options.certificate, *read])
    found, figures = _verified(options), {}
    if options.logs:
        figures["Training, by epoch."] = plot_training(options.logs, found.certificate)
    write_report(
        found.certificate,
        out,
        title=options.title,
        notes=options.notes,
        figures=figures,
        verification=found,
    )
    print(f"Wrote {printable(str(out))}")


def _verified(options: argparse.Namespace) -> Verification:
    certificate = Certificate.load(options.certificate)
    if (options.model and options.named_model) or (options.data and options.named_data):
        raise ValueError("Name the model and the data once each, by position or by flag.")
    model_path, data_path = options.model or options.named_model, options.data or options.named_data
    if data_path and not model_path:
        raise ValueError("The data can only be checked with the model. Pass --model too.")
    model = files.load_model(model_path, options) if model_path else None
    data = files.load_data(data_path, model, options, True) if data_path else files.Data()
    found = verify(certificate, model, data.x, data.y, groups=data.groups)
    if not found:
        raise _FailedError(" ".join(found.problems))
    return found


def _loss(text: str) -> BoundedLoss:
    try:
        settings = json.loads(text) if text.lstrip().startswith("{") else {"name": text}
        return BY_NAME[settings.pop("name")](**settings)
    except (json.JSONDecodeError, KeyError, TypeError):
        raise ValueError(
            "--loss must be a name, or for a loss with settings JSON such as "
            """'{"name": "squared_error", "low": 0, "high": 100}'. """
            f"The names are {', '.join(BY_NAME)}."
        ) from None


def _check_output(path: Path, flag: str, others: Sequence[Path | None]) -> None:
    storage.check_writable(path, flag)
    if any(other and other.resolve() == path.resolve() for other in others):
        raise ValueError(f"{flag} would overwrite {path}, which this command uses. Choose another.")
