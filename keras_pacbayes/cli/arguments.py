"""The command's arguments. `--help` waits for whatever is imported here."""

import argparse
import math
import re
from pathlib import Path
from typing import NoReturn

from keras_pacbayes._version import __version__

# The tests hold these to the library's own tables.
DUPLICATES = ("copies", "natural")
PREVALENCES = ("rows", "training")
PREDICTORS = ("gibbs", "draw", "mean", "vote")
METRICS = (
    "error, accuracy, sensitivity, specificity, precision, npv, f1, auc, balanced_accuracy, "
    "error_increase, sensitivity_change, specificity_change, precision_change, top_K"
)

_STATUSES = (
    "Exit status: 0 on success, 1 if --max-risk or a requirement is not met or verification fails, "
    "2 for bad input or a refusal to certify."
)
_DATA = ".csv, .tsv, .xlsx, .parquet, .npz or a folder of images"
_REQUIRE = (
    "exit with 1 unless the bound meets it; repeat for several. Quote it: 'sensitivity>=0.9', "
    "'f1[cat]>=0.8' for one class, 'f1[mean]>=0.8', 'error@site<=0.1' for each site, "
    "'error@site=north<=0.1' for one"
)

_THRESHOLD = "such as 'precision>=0.9', 'sensitivity[fraud]>=0.95' or 'specificity>=0.99'"

_ARGUMENT = re.compile(r"`(\w+)(?:=([^`]*))?`")
_LIST = re.compile(r"(?<= )\[('.*?')\]")
_FLAGS = {"slices": "--slice", "unlabelled_groups": "--groups"}
# In the library's messages these mean the things, or its functions.
_NO_FLAGS = ("model", "data", "certificate", "x", "y", "export", "command", "tries")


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

    certify = command(
        "certify", "Certify a saved model on labelled rows, a table of predictions, or a plan."
    )
    threshold = command("threshold", "Choose a threshold that meets a requirement, and certify it.")
    sets = command("sets", "Make sets of classes, or intervals, that hold the truth.")
    plan = command("plan", "Choose which rows of a pool to label, and write a table to fill in.")
    for each, out in {
        certify: "certificate",
        threshold: "rule",
        sets: "sets",
        plan: "plan",
    }.items():
        _add_issuing_options(each, Path(f"{out}.json"), has_labels=each is not plan)
    _add_certify_options(certify)
    _add_plan_options(plan)
    threshold.add_argument("--require", required=True, metavar="RULE", help=_THRESHOLD)
    sets.add_argument("--coverage", type=float, default=0.9, help="the share to hold (0.9)")
    sets.add_argument("--per-class", action="store_true", help="hold it within each true class")
    for each in (threshold, sets):
        each.add_argument(
            "--slice",
            action="append",
            dest="slices",
            metavar="COLUMN",
            help="hold it for each value",
        )
    verify = command("verify", "Recompute a certificate, and compare it with a model and data.")
    report = command("report", "Verify a certificate and write it as one HTML page.")
    for each in (verify, report):
        each.add_argument("certificate", type=Path, metavar="CERT.json")
        each.add_argument("model", type=Path, nargs="?", metavar="MODEL")
        each.add_argument("data", type=Path, nargs="?", metavar="DATA")
        each.add_argument("--baseline", metavar="MODEL", help="to recount the comparison with it")
    add = report.add_argument
    add("-o", "--out", type=Path, help="default: the certificate's name with .html")
    add("--title", default="Risk certificate")
    add("--notes", default="", help="plain text to include")
    add("--logs", type=Path, help="BoundMonitor's folder, for a plot of training")
    for each in commands.choices.values():
        _add_file_options(each)
    for each in (certify, verify, report):
        each.add_argument("--require", action="append", metavar="RULE", help=_REQUIRE)
    return top


def with_flags(message: str, options: argparse.Namespace) -> str:
    """The library's message, with this command's flag for each Python argument that it names."""

    def flag(argument: re.Match[str]) -> str:
        name, value = argument[1], argument[2] or ""
        if name in _NO_FLAGS or not (name in options or name in _FLAGS):
            return argument[0]
        found = _FLAGS.get(name, f"--{name.replace('_', '-')}")
        if value == "False":
            return found.replace("--", "--no-")
        if literal := re.fullmatch(r"""["']([\w-]+)["']|([\d.e-]+)""", value):
            return f"{found} {literal[1] or literal[2]}"
        if value.startswith(('["', "['")):
            return found + " " + value.replace('"', "'")
        return found

    message = _ARGUMENT.sub(flag, message)
    if "--class" not in message:
        return message
    return _LIST.sub(lambda names: names[1].replace("', '", ","), message)


def _add_issuing_options(command: argparse.ArgumentParser, out: Path, has_labels: bool) -> None:
    add = command.add_argument
    add("model", type=Path, metavar="MODEL", help=".keras, .tflite, or a table of predictions")
    add("data", type=Path, nargs="?", metavar="DATA", help=_DATA)
    add("-o", "--out", type=Path, default=out, help="default: %(default)s")
    add("--delta", type=float, default=0.05, help="the chance that the result is false (0.05)")
    add("--from-logits", action=argparse.BooleanOptionalAction, help="whether scores are logits")
    add("--class-names", type=_names, metavar="A,B", help="in the outputs' order; default: sorted")
    add("--duplicates", choices=DUPLICATES, help="what repeated inputs are; default: unknown")
    add("--attempts", type=int, default=1, help="how many results you may choose among")
    add("--trained-on", type=Path, metavar="DATA", help="the training rows, to check for a leak")
    add("--held-out", action="store_true", help="declare that the model has not seen these rows")
    if has_labels:
        add(
            "--prevalence",
            choices=PREVALENCES,
            help="whose class frequencies are real, if they differ",
        )
        add(
            "--tries",
            type=Path,
            default=Path("keras-pacbayes-tries.json"),
            metavar="FILE",
            help="remembers which models have met which rows; default: %(default)s",
        )


def _add_plan_options(plan: argparse.ArgumentParser) -> None:
    add = plan.add_argument
    add("--budget", type=int, required=True, help="how many rows to label")
    add("--guess", metavar="COLUMN", help="true where the model seems wrong, or that chance")
    add("--target", type=float, metavar="X", help="the bound to reach, to label in rounds")
    add("--baseline", metavar="MODEL", help="label only where the model differs from this one")
    add("--threshold", type=float, help="on the probability of the second of two classes (0.5)")
    add("--baseline-threshold", type=float, metavar="X", help="the baseline's own (0.5)")
    add("--seed", type=int, help="gives another draw of the rows")


def _add_certify_options(certify: argparse.ArgumentParser) -> None:
    add = certify.add_argument
    add(
        "--max-risk",
        type=_limit,
        metavar="X",
        help="exit with 1 if the bound is above X, in the loss's units",
    )
    add("--loss", help='a name (zero_one), or JSON: {"name": "dice", ...}')
    add("--threshold", type=float, help="on the probability of the second of two classes (0.5)")
    add(
        "--sealed",
        type=_seal,
        metavar="TRIES,PASSES",
        help="show only pass or fail, for so many tries, of which so many may pass",
    )

    add = certify.add_argument_group("metrics").add_argument
    add("--metrics", type=_names, action="extend", metavar="A,B", help=METRICS)
    add("--slice", action="append", dest="slices", metavar="COLUMN", help="repeat for several")
    add(
        "--classes",
        type=_names,
        metavar="A,B",
        help="default: class 1 for labels of 0 and 1, or else all",
    )
    add("--baseline", metavar="MODEL", help="to compare with; among predictions, its column")
    add("--baseline-threshold", type=float, metavar="X", help="the baseline's own (0.5)")

    add = certify.add_argument_group("stochastic models").add_argument
    add("--method", help="kl (the default), mixture, or another of `kpb.certify`")
    add("--predictor", choices=PREDICTORS, help="default: gibbs, new noise for each prediction")
    add("--seed", type=int)
    add("--passes", type=int, help="how often to run each row with new noise")
    add("--checkpoint", type=Path, metavar="FOLDER", help="keep finished work, to resume from")
    add("--votes", type=int, help="for --predictor vote (32)")
    add("--unlabelled", type=Path, metavar="DATA", help="for --predictor mean")
    add("--export", type=Path, metavar="PLAIN.keras", help="save the certified draw or mean")


def _add_file_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("reading files").add_argument
    add("--x", action="append", metavar="NAME", help="an input's array or column; repeat for more")
    add("--y", action="append", metavar="NAME", help="default: y, or in a table label")
    add("--groups", metavar="NAME", help="default: groups, if the file has it")
    add("--ignore", action="append", metavar="NAME", help="a column that is no input and no group")
    add("--predictions", action="append", metavar="NAME", help="default: prediction; or each score")
    add("--max-gb", type=_limit, default=8.0, help="the most that any input may unpack to (8)")
    add(
        "--import",
        action="append",
        default=[],
        dest="imports",
        metavar="MODULE",
        help="a module that registers the model's custom layers",
    )


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _seal(text: str) -> tuple[int, int]:
    if parts := re.fullmatch(r"(\d{1,3}), ?(\d{1,3})", text):
        tries, passes = map(int, parts.groups())
        if 0 < passes <= min(tries, 100):
            return tries, passes
    raise argparse.ArgumentTypeError(
        f"expected up to 999 tries, and up to 100 that pass, such as 100,5. Received: {text!r}"
    )


def _limit(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number such as 0.02, not {text!r}")
