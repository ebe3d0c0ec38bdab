"""A table's columns. Cells stay as they were saved until their use is known."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_pacbayes._support.text import some
from keras_pacbayes.cli import table_files
from keras_pacbayes.data import spelling

_MOST_TITLE_ROWS = 50
_INDEX = re.compile(r"Unnamed: \d+|__index_level_\d+__")
_TOTAL = re.compile(r"((sub|grand) ?)?totals?:?|sum|summe|gesamt")
_SUMMARY = re.compile(r"mean|average|avg")

_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL = re.compile(r"^[+-]?\d*([.,])\d+(?:[eE][+-]?\d+)?$")
_MEASURED = re.compile(r"[+-]?\d*[.,]\d|.*\d\s?%$")


class Table:
    """`expected` are names that the row of column names may hold. Titles above it are skipped."""

    def __init__(self, path: Path, most_gb: float, expected: Iterable[str] = ()) -> None:
        self.path, keys = path, {*map(_key, expected)}
        sheet = _only_sheet(path, table_files.read_sheets(path, most_gb), keys)
        self._delimiter = sheet.delimiter
        self._header, header = _header_row(sheet.rows, keys)
        below = list(enumerate(sheet.rows, 1))[self._header :]
        rows = {number: row for number, row in below if any(map(_is_filled, row))}
        if not rows:
            raise ValueError(f"{path} has no column names, or no rows below them.")
        self._row_numbers = list(rows)
        self._columns = self._read_columns(header, rows)
        self.columns = list(self._columns)
        self._by_key: dict[str, list[str]] = {}
        for name in self.columns:
            self._by_key.setdefault(_key(name), []).append(name)
        self._refuse_repeated_header(header, rows)
        self._refuse_totals()

    def cautions(self) -> list[str]:
        if not (empty := self._row_numbers[-1] - self._header - len(self._row_numbers)):
            return []
        return [f"{self.path.name} has {empty:,} empty rows among the others. They were left out."]

    def has(self, name: str) -> bool:
        return _key(name) in self._by_key

    def find(self, name: str, flag: str) -> str:
        """The column of that name, in any letter case. `flag` is the one that names it."""
        alike = [name] if name in self._columns else self._by_key.get(_key(name), [])
        if len(alike) != 1:
            raise ValueError(
                f"{self.path} has no column {name!r}. Row {self._header} names "
                f"{some(self.columns, 12)}; name the right one with {flag}."
            )
        return alike[0]

    def text(self, name: str) -> np.ndarray:
        """Exactly as saved, with any spaces."""
        return np.fromiter(map(_as_text, self._columns[name]), object)

    def values(self, name: str, classes: Collection[str] = ()) -> np.ndarray:
        """Labels or predictions as text, with decimal points.

        Among measured numbers, a word that is none of `classes` is a slip and not a class.
        """
        cells = np.fromiter(map(_as_text, self._with_decimal_points(name)), object)
        known = {*map(spelling.canonical, classes)}
        unparsed = dict.fromkeys(cells[~np.isfinite(pd.to_numeric(cells, errors="coerce"))])
        words = (cell for cell in unparsed if spelling.as_number(cell) is None)
        strays = [word for word in words if spelling.canonical(word) not in known]
        if strays and _are_measured(cells):
            raise self._not_a_number(name, cells.tolist().index(strays[0]))
        return cells

    def numbers(self, name: str) -> np.ndarray:
        """As `pandas.read_csv` gives them: integers if all are, and NaN for blanks."""
        cells = self._with_decimal_points(name)
        values = pd.to_numeric(np.fromiter(cells, object), errors="coerce")
        for row in np.flatnonzero(pd.isna(values)).tolist():
            if (number := spelling.as_number(cells[row])) is None:
                raise self._not_a_number(name, row)
            values[row] = number
        return values

    def holds_numbers(self, name: str) -> bool:
        """Whether most cells do, so that a stray word is an error and does not make it text."""
        cells = [cell.replace(",", ".") for cell in self.text(name)[:1000]]
        numbers = [spelling.as_number(cell) for cell in cells if not spelling.is_missing(cell)]
        return 2 * numbers.count(None) <= len(numbers)

    def row_name(self, row: int, columns: Sequence[str]) -> str:
        """By its number in the file, with those of the columns that it has no value in."""
        blank = [name for name in columns if spelling.is_missing(self._columns[name][row])]
        note = f", where column {some(blank, 3)} is blank" if blank else ""
        return f"row {self._row_numbers[row]} of {self.path}{note}"

    def refuse_missing(self, name: str, classes: Sequence[str] | None = None) -> None:
        """`classes` is None for a column that holds none."""
        cells = self.text(name).tolist()
        for cell in dict.fromkeys(cells):
            if spelling.is_missing(cell) and spelling.position_of(cell, classes or ()) is None:
                state = f"{cell!r}, which means missing" if cell.strip() else "blank"
                may_be_a_class = cell.strip() and classes is not None
                hint = " If it is a class, list all in --class-names." if may_be_a_class else ""
                raise ValueError(
                    f"{self._place(name, cells.index(cell))} is {state}. Fill it in, or remove "
                    f"such rows by a rule that does not look at the model's errors.{hint}"
                )

    def _place(self, name: str, row: int) -> str:
        return f"In {self.path}, row {self._row_numbers[row]} of column {name!r}"

    def _not_a_number(self, name: str, row: int) -> ValueError:
        return ValueError(
            f"{self._place(name, row)} is {str(self._columns[name][row])[:40]!r}, and must be a "
            "number. Write it without units, percent signs or thousands separators, and with the "
            "same decimal mark as the other rows."
        )

    def _with_decimal_points(self, name: str) -> Sequence[Any]:
        cells = self._columns[name]
        if self._delimiter in (",", None) and not any("," in str(cell) for cell in cells):
            return cells
        sure, unsure = _marks(cells)
        marks = {*sure}
        if not marks and not unsure.empty:
            marks, row = self._marks_in_the_file, unsure.index[0]
            if len(marks) != 1 or marks != {*unsure}:
                raise ValueError(
                    f"{self._place(name, row)} is {cells[row]!r}, which may have decimals or a "
                    "thousands separator. Save the table as .xlsx, or as CSV with commas between "
                    "cells, decimal points and no thousands separators."
                )
        if marks != {","}:
            return cells
        if "." in {*unsure}:
            raise self._not_a_number(name, unsure.index[unsure == "."][0])
        numbers = {*sure.index, *unsure.index}
        return [
            cell.replace(",", ".") if row in numbers else cell for row, cell in enumerate(cells)
        ]

    @functools.cached_property
    def _marks_in_the_file(self) -> set[str]:
        return {mark for cells in self._columns.values() for mark in _marks(cells)[0]}

    def _read_columns(
        self, header: list[str], rows: dict[int, list[Any]]
    ) -> dict[str, Sequence[Any]]:
        width = max(place for place, name in enumerate(header, 1) if name)
        for number, row in rows.items():
            if len(row) < width:
                raise ValueError(
                    f"In {self.path}, row {number} has fewer cells than row {self._header}. If the "
                    "file was cut short, save it again. Remove any notes or totals."
                )
            if any(map(_is_filled, row[width:])):
                raise ValueError(
                    f"In {self.path}, row {number} has more cells than row {self._header} names. "
                    "Name each column, and quote any cell that holds the separator, as a number "
                    "with a decimal comma may."
                )
        if twice := [name for name, count in Counter(header).items() if name and count > 1]:
            raise ValueError(f"{self.path} has several columns named {some(twice)}. Rename them.")
        columns = zip(header[:width], zip(*rows.values(), strict=False), strict=False)
        return {
            name or f"Unnamed: {place}": cells
            for place, (name, cells) in enumerate(columns)
            if name or any(map(_is_filled, cells))
        }

    def _refuse_repeated_header(self, header: list[str], rows: dict[int, list[Any]]) -> None:
        words = {_key(name) for name in header if name}
        if all(map(str.isdecimal, words)):
            return
        first = next(place for place, name in enumerate(header) if name)
        for number, row in rows.items():
            if _key(row[first]) in words and words <= {*map(_key, row)}:
                raise ValueError(
                    f"In {self.path}, row {number} repeats the column names, as where files were "
                    "joined. Remove that row."
                )

    def _refuse_totals(self) -> None:
        count = len(self._row_numbers)
        first = next(iter(self._columns.values()))
        titled = [row for row, cell in enumerate(first) if _TOTAL.fullmatch(_key(cell))]
        for row in dict.fromkeys([0, *range(max(count - 3, 0), count), *titled[:1]]):
            if count > 3 and (self._is_called_a_total(row) or self._sums_the_others(row)):
                raise ValueError(
                    f"In {self.path}, row {self._row_numbers[row]} holds totals, and is not an "
                    "example. Remove that row."
                )

    def _is_called_a_total(self, row: int) -> bool:
        columns = self._columns.values()
        has_blanks = not all(_is_filled(cells[row]) for cells in columns)
        for place, cells in enumerate(columns):
            word = _key(cells[row])
            is_called_so = _TOTAL.fullmatch(word) or (has_blanks and _SUMMARY.fullmatch(word))
            is_a_title = is_called_so and (has_blanks or not place)
            # A class may be called "total" too.
            if is_a_title and (word.startswith("sub") or cells.count(cells[row]) == 1):
                return True
        return False

    def _sums_the_others(self, row: int) -> bool:
        if row not in (0, len(self._row_numbers) - 1):
            return False
        sums = []
        for cells in list(self._columns.values())[:20]:
            if np.isfinite(total := _rough_numbers([cells[row]])[0]):
                others = np.nan_to_num(np.delete(_rough_numbers(cells), row), posinf=0, neginf=0)
                is_sum = np.isclose(total, others.sum(), rtol=1e-3, atol=0)
                sums.append(
                    is_sum and np.count_nonzero(others) > 4 and abs(total) > max(abs(others))
                )
        return 2 * sums.count(True) > len(sums)


def is_index(name: str) -> bool:
    """Whether it is what pandas calls a saved index."""
    return bool(_INDEX.fullmatch(name))


def _only_sheet(path: Path, sheets: list[table_files.Sheet], keys: set[str]) -> table_files.Sheet:
    filled = [each for each in sheets if any(any(map(_is_filled, row)) for row in each.rows)]
    if not filled:
        raise ValueError(f"{path} is empty.")
    named = [each for each in filled if keys & {*map(_key, _header_row(each.rows, keys)[1])}]
    if len(found := named or filled) > 1:
        raise ValueError(
            f"{path} has the tables {some([each.name for each in found])}. Save the right sheet "
            "as a file of its own."
        )
    return found[0]


def _header_row(rows: list[list[Any]], keys: set[str]) -> tuple[int, list[str]]:
    """Its number from 1, and its names. Titles have fewer cells, and none of the expected names."""
    start = next(number for number, row in enumerate(rows) if any(map(_is_filled, row)))
    top = dict(enumerate(rows[start : start + _MOST_TITLE_ROWS], start))
    filled = {number: sum(map(_is_filled, row)) for number, row in top.items()}
    usual = Counter(reversed([*filter(None, filled.values())])).most_common(1)[0][0]
    # An index column has no name, so the names may be one fewer than the cells.
    wide = [number for number in top if filled[number] >= max(usual - 1, min(usual, 2))]
    named = [n for n in top if filled[n] > 1 and keys & {*map(_key, top[n])}]
    found = min([*named, *wide])
    if found not in named and named and len(keys & {*map(_key, top[named[0]])}) > 1:
        # What looks wide may be a title with a comma, unless it holds an example's numbers.
        above = [cell for n in wide if n < named[0] for cell in top[n] if _is_filled(cell)]
        if np.isnan(_rough_numbers(above)).all() and len(above) <= filled[named[0]]:
            found = named[0]
    return found + 1, [spelling.as_text(cell) for cell in top[found]]


def _key(cell: Any) -> str:
    return spelling.as_text(cell).lstrip("\ufeff").casefold()


def _is_filled(cell: Any) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


def _as_text(cell: Any) -> str:
    return cell if isinstance(cell, str) else spelling.as_text(cell)


def _are_measured(cells: Iterable[str]) -> bool:
    """Whether most of them have decimals or a percent sign."""
    present = [cell.strip() for cell in cells if not spelling.is_missing(cell)]
    return 2 * sum(bool(_MEASURED.match(cell)) for cell in present) > len(present)


def _rough_numbers(cells: Sequence[Any]) -> np.ndarray:
    texts = np.array([str(cell).replace(",", ".") for cell in cells], object)
    return pd.to_numeric(texts, errors="coerce").astype(float)


def _marks(cells: Sequence[Any]) -> tuple[pd.Series, pd.Series]:
    """By row: the marks that are surely decimal, and those that may separate thousands."""
    texts = pd.Series(
        [cell.strip() if isinstance(cell, str) else "" for cell in cells], dtype=object
    )
    marks = texts.str.extract(_DECIMAL, expand=False)
    is_unsure = texts.str.fullmatch(_AMBIGUOUS)
    return marks[~is_unsure].dropna(), marks[is_unsure]
