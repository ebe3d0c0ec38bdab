"""The command's arguments."""

import argparse
import math
from pathlib import Path
from typing import NoReturn

from keras_pacbayes._version import __version__
from keras_pacbayes.data.census import DUPLICATES
from keras_pacbayes.proofs.table import METHOD_NAMES, PREDICTOR_NAMES

_STATUSES = (
    "Exit status: 0 on success, 1 if the bound is above --max-risk or verification fails, 2 for "
    "bad input or a refusal to certify."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See `{self.prog} --help`.")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="keras-pacbayes", epilog=_STATUSES, allow_abbrev=False)
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=summary, epilog=_STATUSES, allow_abbrev=False
        )

    certify = command("certify", "Certify a saved stochastic model on the rows of a .npz file.")
    _add_certify_options(certify)
    verify = command("verify", "Recompute a certificate, and compare it with a model and data.")
    report = command("report", "Verify a certificate and write it as one HTML page.")
    for each in (verify, report):
        each.add_argument("certificate", type=Path, metavar="CERT.json")
        each.add_argument("model", type=Path, nargs="?", metavar="MODEL.keras")
        each.add_argument("data", type=Path, nargs="?", metavar="DATA.npz")
        each.add_argument("--model", type=Path, dest="named_model", metavar="MODEL.keras")
        each.add_argument("--data", type=Path, dest="named_data", metavar="DATA.npz")
    add = report.add_argument
    add("-o", "--out", type=Path, help="default: the certificate's name with .html")
    add("--title", default="Risk certificate")
    add("--notes", default="", help="plain text to include")
    add("--logs", type=Path, help="BoundMonitor's folder, for a plot of training")
    for each in (certify, verify, report):
        _add_file_options(each)
    return top


def _add_certify_options(certify: argparse.ArgumentParser) -> None:
    add = certify.add_argument
    add("model", type=Path, metavar="MODEL.keras")
    add("data", type=Path, metavar="DATA.npz")
    add("-o", "--out", type=Path, default=Path("certificate.json"), help="default: %(default)s")
    add(
        "--max-risk",
        type=_limit,
        metavar="X",
        help="exit with 1 if the bound is above X, in the loss's units",
    )
    add("--delta", type=float, default=0.05, help="default: %(default)s")
    add("--method", choices=METHOD_NAMES, default="kl")
    add("--predictor", choices=PREDICTOR_NAMES, default="gibbs")
    add("--loss", default="zero_one", help='a name, or JSON such as {"name": "dice", ...}')
    add("--duplicates", choices=DUPLICATES, default="copies")
    add("--seed", type=int)
    add("--attempts", type=int, default=1, help="how many certificates you may choose among")
    add("--passes", type=int, help="evaluations of each row")
    add("--checkpoint", type=Path, metavar="FOLDER", help="keep finished work, to resume from")
    add("--votes", type=int, default=32, help="for --predictor vote")
    add("--unlabelled", type=Path, metavar="FRESH.npz", help="for --predictor mean")
    add("--trained-on", type=Path, metavar="TRAIN.npz", help="if training used a dataset")
    add("--export", type=Path, metavar="PLAIN.keras", help="save the certified draw or mean")


def _add_file_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("reading files").add_argument
    add("--x", action="append", metavar="ARRAY", help="default: x; repeat for several inputs")
    add("--y", action="append", metavar="ARRAY", help="default: y; repeat for several outputs")
    add("--groups", metavar="ARRAY", help="default: groups, if the file has it")
    add("--max-gb", type=_limit, default=8.0, help="the most that a file may unpack to (8)")
    add(
        "--import",
        action="append",
        default=[],
        dest="imports",
        metavar="MODULE",
        help="a module that registers the model's custom layers",
    )


def _limit(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number such as 0.02, not {text!r}")
