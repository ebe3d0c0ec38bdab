"""Times training, certifying and predicting, against plain Keras and the peers.

python benchmarks/speed --data mnist.npz --peers .peers/bin/python

The contenders for each kind of work take turns, so that a busy moment slows them all alike.
"""

import argparse
import contextlib
import functools
import itertools
import json
import math
import os
import platform
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from protocol import MARK
from scipy.special import rel_entr

Rounds = list[dict[str, Any]]

_BACKENDS = ("tensorflow", "jax", "torch")
_FRAMEWORKS = {"tfp.layers": "tensorflow", "bayesian-torch": "torch", "pacbb": "torch"}
_PEERS = [
    f"{library} {kind}"
    for library in ("tfp.layers", "bayesian-torch")
    for kind in ("Reparameterization", "Flipout")
]

# Each kind of work has its contenders, the first of which the others are compared with, and rounds.
WORK = {
    "training lenet5": (["plain", "default", *_PEERS], 10),
    "training cifar": (["plain", "default", *_PEERS], 4),
    "training fcn": (["plain", "default", "per weight", *_PEERS], 10),
    "lora gpt2": (["plain", "default"], 3),
    "certifying fcn": (["plain", "ours", "pacbb"], 1),
    "certifying lenet5": (["plain", "ours", "pacbb"], 1),
    "row lenet5": (["plain", "predict", "update"], 3),
    "monitor fcn": (["ours"], 2),
}


@contextlib.contextmanager
def started(contender: str, work: str, backend: str, options: argparse.Namespace) -> Iterator[Any]:
    """Yields a function that has the contender do one round."""
    folder = Path(__file__).parent
    command = [sys.executable, folder / "ours.py", contender, work, options.data or ""]
    if is_peer(contender):
        command = [options.peers, folder / "peers.py", contender, work.split()[1]]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, stderr=log, env={**os.environ, "KERAS_BACKEND": backend}, **pipes
        ) as child,
    ):

        def answer() -> dict[str, Any]:
            for line in child.stdout or ():
                if line.startswith(MARK):
                    return json.loads(line.removeprefix(MARK))
            log.seek(0)
            raise SystemExit(f"{contender} failed at {work}:\n{log.read()[-2000:]}")

        def one_round() -> dict[str, Any]:
            print(file=child.stdin, flush=True)
            return answer()

        answer()
        yield one_round


def is_peer(contender: str) -> bool:
    return contender.split()[0] in _FRAMEWORKS


def measure(work: str, backend: str, options: argparse.Namespace) -> dict[str, Rounds]:
    """The first round of each includes its tracing."""
    contenders, rounds = WORK[work]
    absent = [each for each in contenders if is_peer(each)]
    if options.peers:  # Each runs beside Keras on its own framework.
        absent = [each for each in absent if _FRAMEWORKS[each.split()[0]] != backend]
    contenders = [each for each in contenders if each not in absent]
    with contextlib.ExitStack() as stack:
        players = {
            each: stack.enter_context(started(each, work, backend, options)) for each in contenders
        }
        results = [{each: play() for each, play in players.items()} for _ in range(1 + rounds)]
    return {each: [result[each] for result in results] for each in contenders}


def typical_seconds(rounds: Rounds) -> float:
    # The first step of a `fit` also starts its input pipeline.
    return median(s for each in rounds[1:] for s in each["seconds"][len(each["seconds"]) > 1 :])


def report(work: str, results: dict[str, Rounds]) -> None:
    first = next(iter(results.values()))
    print(f"\n{work:36}{'median s':>10}{'ratio':>8}{'first s':>9}{'peak MB':>9}{'ratio':>7}")
    for contender, rounds in results.items():
        seconds, memory = typical_seconds(rounds), rounds[-1]["megabytes"]
        print(
            f"  {contender:34}{seconds:10.4f}{seconds / typical_seconds(first):8.2f}"
            f"{rounds[0]['seconds'][0]:9.1f}{memory:9.0f}"
            f"{memory / max(first[-1]['megabytes'], 1):7.2f}"
        )
    ours = results.get("ours", first)
    last = ours[-1]
    if "term" in last:
        print(f"  Error {last['risk']:.2%}; Monte Carlo term {100 * last['term']:.3f} points.")
    if "pacbb" in results:
        risk, upper = last["risk"], last["risk"] + last["term"]
        passes = -math.log(last["delta"]) / (rel_entr(risk, upper) + rel_entr(1 - risk, 1 - upper))
        seconds = passes * typical_seconds(results["pacbb"])
        print(
            f"  pacbb's row is one pass. That term takes it {passes:,.0f}: by extrapolation "
            f"{seconds / 3600:,.0f} hours, or {seconds / typical_seconds(ours):,.0f} times ours."
        )
    if "inside" in last:
        share = median(each["inside"] / each["seconds"][0] for each in first[1:])
        print(f"  BoundMonitor takes {share:.2%} of an epoch.")


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return (
        f"{os.cpu_count()} cores of {names[0] if names else platform.processor()}, Python "
        f"{platform.python_version()}, oneDNN {os.environ.get('TF_ENABLE_ONEDNN_OPTS', 'unset')}"
    )


def seconds_for_help() -> float:
    command = [sys.executable, "-m", "keras_pacbayes", "--help"]
    run = functools.partial(subprocess.run, command, check=True, capture_output=True)
    return median(timeit.repeat(run, number=1))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="MNIST as a .npz file, needed for certifying")
    parser.add_argument("--peers", type=Path, help="the Python of the peers' environment")
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK), metavar="WORK")
    parser.add_argument("--backends", nargs="+", choices=_BACKENDS, default=_BACKENDS)
    options = parser.parse_args(argv)
    for flag, path in (("--data", options.data), ("--peers", options.peers)):
        if path and not path.is_file():
            parser.error(f"{flag}: there is no file {path}")
    print(hardware())
    print(f"keras-pacbayes --help takes {seconds_for_help():.2f} s.")
    for work, backend in itertools.product(options.only, options.backends):
        if work.startswith("certifying") and not options.data:
            print(f"\n{work}: left out, because it needs --data")
        else:
            report(f"{work} on {backend}", measure(work, backend, options))


if __name__ == "__main__":
    main()
