"""The table that a plan gives to those who label, and reading it back."""

import argparse
import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from keras_pacbayes import _files as files
from keras_pacbayes.cli.tables import Table
from keras_pacbayes.data.classes import as_number, as_text, canonical

ROW, LABEL = "pool_row", "label"


def write_sheet(path: Path, rows: np.ndarray, shown: Mapping[str, Sequence[str]]) -> None:
    """`shown` are columns of the whole pool. Its rows are numbered from 1."""
    names = [name for name in shown if canonical(name) not in (ROW, LABEL)]
    writer = csv.writer(text := io.StringIO())
    writer.writerow([ROW, LABEL, *map(_inert, names)])
    writer.writerows([row + 1, "", *(_inert(shown[name][row]) for name in names)] for row in rows)
    # Without the mark, Excel takes the file for Windows-1252.
    files.write_atomically(path, text.getvalue().encode("utf-8-sig"))


def read_sheet(
    path: Path, rows: np.ndarray, options: argparse.Namespace
) -> tuple[list[str], dict[int, str]]:
    """A label for each of `rows`, however the table was sorted, and where in the file each is."""
    label = options.y[0] if options.y else LABEL
    table = Table(path, options.max_gb, [ROW, label])
    if not table.has(ROW):
        raise ValueError(f"{path} has no column {ROW!r}. Fill in the table that `plan` wrote.")
    place_of = {str(row + 1): place for place, row in enumerate(rows.tolist())}
    labels, places = [""] * len(rows), dict[int, str]()
    cells = zip(
        table.text(table.find(ROW, "")), table.values(table.find(label, "--y")), strict=True
    )
    for line, (row, cell) in enumerate(cells):
        where = table.row_name(line, [])
        if (place := place_of.get(canonical(row))) is None or place in places:
            raise ValueError(
                f"In {where}, {ROW} is {row!r}, which is not a row of this plan or occurs twice. "
                "Use the table that was written with the plan, and change only its labels."
            )
        labels[place], places[place] = as_text(cell), where
    return labels, places


def _inert(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and as_number(cell) is None
    return f"'{cell}" if is_formula else cell
