"""Times the gate on a table of predictions, beside importing pandas and `scipy.stats`."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

# In a process of its own, since on Linux a child's peak memory starts from its parent's.
WRITE_TABLE = """
import sys, numpy as np, pandas as pd
rng, rows = np.random.default_rng(0), int(sys.argv[1])
label = rng.integers(2, size=rows)
prediction = np.clip(rng.normal(0.3 + 0.4 * label, 0.12), 0, 1)
table = {"label": label, "prediction": prediction, "site": rng.choice(list("abc"), rows)}
pd.DataFrame(table).to_csv("predictions.csv", index=False)
"""
GATE = ["-m", "keras_pacbayes", "certify", "predictions.csv"]
COMMANDS = {
    "import pandas, scipy.stats": ["-c", "import pandas, scipy.stats"],
    "One bound": [*GATE, "--max-risk", "0.1"],
    "Metrics by slice": [*GATE, "--metrics", "f1,auc", "--require", "error@site<=0.1"],
}


def measure(arguments: list[str], folder: Path) -> tuple[float, float]:
    """The seconds and the peak megabytes of a fresh Python process."""
    start = time.perf_counter()
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed library is compiled once.
    with tempfile.TemporaryDirectory() as folder:
        measure(["-c", WRITE_TABLE, str(options.rows)], Path(folder))
        # The commands take turns, so that other work slows them alike.
        rounds = [
            [measure(arguments, Path(folder)) for arguments in COMMANDS.values()]
            for _ in range(options.repeats)
        ]
    reference = median(each[0][0] for each in rounds)
    print("| | Seconds | Multiple | Peak MB |\n|---|---|---|---|")
    for name, runs in zip(COMMANDS, zip(*rounds, strict=True), strict=True):
        seconds, megabytes = map(median, zip(*runs, strict=True))
        print(f"| {name} | {seconds:.2f} | {seconds / reference:.2f} | {megabytes:.0f} |")


if __name__ == "__main__":
    main()
