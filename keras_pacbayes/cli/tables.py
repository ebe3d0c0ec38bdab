"""Reading a CSV file. Every cell is read as text, and converted once its use is known."""

import math
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from keras_pacbayes._support.text import some

_SAVE_AGAIN = "Save it as CSV in UTF-8, with commas between cells and the column names in row 1."
_BLANKS = ("", "na", "n/a", "#n/a", "nan", "null")
_TRUTH_VALUES = {"true": 1.0, "false": 0.0}


class CsvFile:
    """Wholly empty rows hold no example, and are left out."""

    def __init__(self, path: Path) -> None:
        self.path, cells = path, _read_cells(path)
        self.columns = [name.strip() for name in cells.iloc[0].fillna("")]
        is_empty = cells.fillna("").map(str.strip).eq("").all(axis=1)
        self._cells, self._empty_rows = cells[~is_empty].iloc[1:], int(is_empty.sum())
        self._check_form()
        self._cells.columns = self.columns
        unused = [name for name in self.columns if not name and self._is_all_blank(name)]
        self.columns = [name for name in self.columns if name not in unused]

    def cautions(self) -> list[str]:
        """About lines of the file that are not rows of their own."""
        found = []
        if self._empty_rows:
            found.append(
                f"{self.path.name} has {self._empty_rows:,} empty rows, which were left out."
            )
        if breaks := int(self._cells.map(lambda cell: cell.count("\n")).to_numpy().sum()):
            found.append(
                f"{breaks:,} lines of {self.path.name} lie inside quoted cells. If a quote is a "
                "stray one, those are rows that were not counted."
            )
        return found

    def text(self, name: str, flag: str) -> np.ndarray:
        """`flag` is the one that names the column."""
        if self.columns.count(name) != 1:
            raise ValueError(
                f"{self.path} has no column {name!r}. Row 1 names {some(self.columns, 12)}; name "
                f"the right one with {flag}."
            )
        return self._cells[name].to_numpy(object)

    def names(self, name: str, flag: str) -> np.ndarray:
        """Cells that stand for a class, a group or a slice."""
        return np.array([as_name(cell) for cell in self.text(name, flag)], object)

    def filled(self, name: str, flag: str) -> np.ndarray:
        """The same, for a column in which no row may be blank."""
        values = self.names(name, flag)
        if (blank := values == "").any():
            raise ValueError(
                f"{self._place(int(blank.argmax()), name)} is blank. Fill it in, or remove "
                "such rows by a rule that does not look at the model's errors."
            )
        return values

    def numbers(self, name: str, flag: str) -> np.ndarray:
        """With NaN for blanks."""
        cells = self.text(name, flag)
        values = list(map(_as_number, cells))
        if None in values:
            row = values.index(None)
            raise ValueError(
                f"{self._place(row, name)} is {cells[row][:40]!r}, and must be a number. Write it "
                "with a decimal point, and without units or thousands separators."
            )
        return np.array(values, np.float64)

    def holds_numbers(self, name: str, flag: str) -> bool:
        """Whether most cells do, so that a stray one is an error and not a class of its own."""
        cells = [cell for cell in self.text(name, flag) if cell.strip().lower() not in _BLANKS]
        return 2 * sum(_as_number(cell) is not None for cell in cells) >= len(cells)

    def _place(self, row: int, name: str) -> str:
        return f"In {self.path}, row {self._cells.index[row] + 1} of column {name!r}"

    def _is_all_blank(self, name: str) -> bool:
        return bool(self._cells.loc[:, self._cells.columns == name].eq("").all(axis=None))

    def _check_form(self) -> None:
        if len(self.columns) == 1 and (marks := {";", "\t", "|"} & set(self.columns[0])):
            raise ValueError(f"{self.path} has {min(marks)!r} between its cells. {_SAVE_AGAIN}")
        if not any(self.columns) or self._cells.empty:
            raise ValueError(
                f"{self.path} has no column names, or no rows below them. {_SAVE_AGAIN}"
            )
        if twice := [name for name, count in Counter(self.columns).items() if name and count > 1]:
            raise ValueError(f"{self.path} has several columns named {some(twice)}. Rename them.")
        if (short := self._cells.isna().any(axis=1)).any():
            raise ValueError(
                f"In {self.path}, row {short.idxmax() + 1} has fewer cells than row 1. If the file "
                "was cut short, save it again. Remove any notes or totals."
            )


def as_name(cell: str) -> str:
    """Without spaces around it, and the same for 1 and 1.0."""
    return re.sub(r"^(-?\d+)\.0*$", r"\1", cell.strip())


def _read_cells(path: Path) -> pd.DataFrame:
    try:
        # Without a header and with this engine, pandas renames no column and fills in no row.
        return pd.read_csv(
            path,
            header=None,
            dtype=object,
            engine="python",
            encoding="utf-8-sig",
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text. {_SAVE_AGAIN}") from None
    except ValueError as error:
        raise ValueError(
            f"{path} cannot be read: {str(error).rstrip('.')}. {_SAVE_AGAIN}"
        ) from None


def _as_number(cell: str) -> float | None:
    text = cell.strip().lower()
    if text in _BLANKS:
        return math.nan
    try:
        return _TRUTH_VALUES[text] if text in _TRUTH_VALUES else float(text)
    except ValueError:
        return None
