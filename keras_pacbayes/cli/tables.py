"""From the file of a table to its columns. Cells stay as saved until their use is known.

A library is imported only for a file that needs it, so that a plain CSV file is read quickly.
"""

import bz2
import csv
import functools
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_pacbayes._text import first_cause, some
from keras_pacbayes.data.classes import as_number, as_text, canonical, is_missing, position_of

_TEXT = (".csv", ".tsv", ".tab", ".txt")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PARQUET = (".parquet", ".pq")
_PACKED: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": lambda path: _only_member(zipfile.ZipFile(path)),
}
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_DELIMITERS = (",", ";", "\t", "|")

_BYTES_PER_GB = 2**30
_MOST_TITLE_ROWS = 50
_TOTAL = re.compile(r"((sub|grand) ?)?totals?:?|sum|summe|gesamt")
_SUMMARY = re.compile(r"mean|average|avg")

_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL = re.compile(r"^[+-]?\d*([.,])\d+(?:[eE][+-]?\d+)?$")
_MEASURED = re.compile(r"[+-]?\d*[.,]\d|.*\d\s?%$")  # With decimals or a percent sign.

Sheet = list[list[Any]]
"""Rows of cells, which are text or whatever type the format stores. A blank one is ""."""


def is_table(path: Path) -> bool:
    if path.suffix.lower() in _PACKED:
        return Path(path.stem).suffix.lower() in _TEXT
    return path.suffix.lower() in (*_TEXT, *_WORKBOOKS, *_PARQUET)


def check_size(path: Path, size: int, most_gb: float) -> None:
    if size > most_gb * _BYTES_PER_GB:
        raise ValueError(
            f"{path} takes {size / _BYTES_PER_GB:.3g} GB or more once unpacked, over the limit of "
            f"{most_gb:g}. If that is expected, raise --max-gb."
        )


def check_archive(path: Path, most_gb: float) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(entry.file_size for entry in archive.infolist()), most_gb)
    except zipfile.BadZipFile:
        raise ValueError(
            f"{path} is cut short, or is not a {path.suffix} file. Save it again."
        ) from None


class Table:
    """`expected` are names that the row of column names may hold. Titles above it are skipped."""

    def __init__(self, path: Path, most_gb: float, expected: Iterable[str] = ()) -> None:
        self.path, keys = path, {*map(_key, expected)}
        sheet, self._delimiter = _read_sheet(path, most_gb, keys)
        if _is_empty(sheet):
            raise ValueError(f"{path} is empty.")
        self._header, header = _header_row(sheet, keys)
        below = enumerate(sheet[self._header :], self._header + 1)
        rows = {number: row for number, row in below if any(map(_is_filled, row))}
        if not rows:
            raise ValueError(f"{path} has no column names, or no rows below them.")
        self._row_numbers = list(rows)
        self._columns = self._read_columns(header, rows)
        self.columns = list(self._columns)
        self._refuse_repeated_header(header, rows)
        self._refuse_totals()
        self.cautions = []
        if empty := self._row_numbers[-1] - self._header - len(rows):
            self.cautions.append(
                f"{path.name} has {empty:,} empty rows among the others. They were left out."
            )

    def has(self, name: str) -> bool:
        return bool(self._called(name))

    def among(self, names: Iterable[str], flag: str) -> list[str]:
        """The columns of those of the names that the table has."""
        return [self.find(name, flag) for name in names if self.has(name)]

    def find(self, name: str, flag: str) -> str:
        """The column of that name, in any letter case. `flag` is the one that names it."""
        if len(alike := self._called(name)) != 1:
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
        known = {*map(canonical, classes)}
        unparsed = dict.fromkeys(cells[~np.isfinite(pd.to_numeric(cells, errors="coerce"))])
        words = (cell for cell in unparsed if as_number(cell) is None)
        strays = [word for word in words if canonical(word) not in known]
        if strays:
            present = [cell.strip() for cell in cells if not is_missing(cell)]
            if 2 * sum(bool(_MEASURED.match(cell)) for cell in present) > len(present):
                raise self._not_a_number(name, cells.tolist().index(strays[0]))
        return cells

    def numbers(self, name: str) -> np.ndarray:
        """As `pandas.read_csv` gives them: integers if all are, and NaN for blanks."""
        cells = self._with_decimal_points(name)
        values = pd.to_numeric(np.fromiter(cells, object), errors="coerce")
        for row in np.flatnonzero(pd.isna(values)).tolist():
            if (number := as_number(cells[row])) is None:
                raise self._not_a_number(name, row)
            values[row] = number
        return values

    def holds_numbers(self, name: str) -> bool:
        """Whether most cells do, so that a stray word is an error and does not make it text."""
        cells = [cell.replace(",", ".") for cell in self.text(name)[:1000]]
        numbers = [as_number(cell) for cell in cells if not is_missing(cell)]
        return 2 * numbers.count(None) <= len(numbers)

    def row_name(self, row: int, columns: Sequence[str]) -> str:
        """By its number in the file, with those of the columns that it has no value in."""
        blank = [name for name in columns if is_missing(self._columns[name][row])]
        note = f", where column {some(blank, 3)} is blank" if blank else ""
        return f"row {self._row_numbers[row]} of {self.path}{note}"

    def refuse_missing(self, name: str, classes: Sequence[str] | None = None) -> None:
        """`classes` is None for a column that holds none."""
        cells = self.text(name).tolist()
        for cell in dict.fromkeys(cells):
            if is_missing(cell) and position_of(cell, classes or ()) is None:
                state = f"{cell!r}, which means missing" if cell.strip() else "blank"
                may_be_a_class = cell.strip() and classes is not None
                hint = " If it is a class, list all in --class-names." if may_be_a_class else ""
                raise ValueError(
                    f"{self._place(name, cells.index(cell))} is {state}. Fill it in, or remove "
                    f"such rows by a rule that does not look at the model's errors.{hint}"
                )

    def _called(self, name: str) -> list[str]:
        if name in self._columns:
            return [name]
        return [column for column in self.columns if _key(column) == _key(name)]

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
        if self._delimiter == "," and not any("," in str(cell) for cell in cells):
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


def _read_sheet(path: Path, most_gb: float, keys: set[str]) -> tuple[Sheet, str]:
    """With its delimiter. A format that has none writes numbers as a file with commas does."""
    check_size(path, path.stat().st_size, most_gb)
    suffix = path.suffix.lower()
    if suffix in _WORKBOOKS:
        return _read_workbook(path, most_gb, keys), ","
    if suffix in _PARQUET:
        return _read_parquet(path, most_gb), ","
    text = _decoded(path, _unpacked(path, most_gb) if suffix in _PACKED else path.read_bytes())
    delimiter = _delimiter(text)
    return _read_text(path, text, delimiter), delimiter


def _unpacked(path: Path, most_gb: float) -> bytes:
    try:
        with _PACKED[path.suffix.lower()](path) as file:
            # Measured before any of it is kept, so that a refusal needs no memory.
            while file.read(2**22):
                check_size(path, file.tell(), most_gb)
            file.seek(0)
            return file.read()
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise _damaged(path, first_cause(error)) from None


def _only_member(archive: zipfile.ZipFile) -> Any:
    names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise ValueError(f"{archive.filename} holds {len(names)} files. Unpack the table first.")
    return archive.open(names[0])


def _read_text(path: Path, text: str, delimiter: str) -> Sheet:
    # Only the delimiter is taken: quotes are those of RFC 4180, as pandas reads them.
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    rows: list[list[str]] = []
    try:
        rows.extend(reader)
    except csv.Error as error:
        raise ValueError(
            f"In {path}, row {len(rows) + 1} cannot be read: {error}. A cell that begins with a "
            "quote must end with one, and quotes inside it are doubled."
        ) from None
    if reader.line_num > len(rows):
        _refuse_stray_quotes(path, rows, delimiter)
    return rows


def _decoded(path: Path, raw: bytes) -> str:
    if raw.isascii() and b"\0" not in raw:
        return raw.decode()
    import chardet

    encoding = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)["encoding"]
    try:
        return raw.decode(encoding or "utf-8")
    except UnicodeError:
        raise _damaged(path, "It is not text in UTF-8, UTF-16 or Windows-1252.") from None


def _delimiter(text: str) -> str:
    # Whole lines, since half of one would look like a row of another width.
    lines = text[:400_000].replace("\0", "").splitlines(keepends=True)[:100]
    while len(lines) > 6 and sum(map(len, lines)) > 10_000:
        lines.pop()
    start = "".join(lines)
    if {*start} & {*_DELIMITERS} <= {","}:
        return ","
    import clevercsv

    dialect = clevercsv.Detector().detect(start, delimiters=_DELIMITERS)
    return (dialect and dialect.delimiter) or ","


def _refuse_stray_quotes(path: Path, rows: list[list[str]], delimiter: str) -> None:
    """Two quotes that were typed as text turn the rows between them into one cell."""
    lines = ((number, delimiter.join(row).splitlines()) for number, row in enumerate(rows))
    broken = {number: parts for number, parts in lines if len(parts) > 1}
    are_rows = (
        0 < part.count(delimiter) == len(rows[number]) - 1
        for number, parts in broken.items()
        for part in parts
    )
    if broken and all(are_rows):
        raise ValueError(
            f"In {path}, a quote in row {min(broken) + 1} makes one cell of lines that look like "
            "rows. Remove it if it is a stray one. If not, save the table as .xlsx or Parquet."
        )


def _read_workbook(path: Path, most_gb: float, keys: set[str]) -> Sheet:
    """Its only table, or the only one with any of the expected names."""
    from python_calamine import CalamineError, CalamineWorkbook

    if zipfile.is_zipfile(path):
        check_archive(path, most_gb)
    try:
        with CalamineWorkbook.from_path(path) as book:
            can_merge = path.suffix.lower() != ".ods"
            sheets = {name: _sheet(book, name, can_merge) for name in book.sheet_names}
    except (CalamineError, OSError) as error:
        raise _damaged(path, first_cause(error)) from None
    filled = [name for name, sheet in sheets.items() if not _is_empty(sheet)]
    named = [name for name in filled if keys & {*map(_key, _header_row(sheets[name], keys)[1])}]
    if len(found := named or filled) > 1:
        raise ValueError(
            f"{path} has the tables {some(found)}. Save the right sheet as a file of its own."
        )
    return sheets[found[0]] if found else []


def _sheet(book: Any, name: str, can_merge: bool) -> Sheet:
    """A cell that is merged over several rows, as pandas saves an index, holds for each."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=can_merge)
    rows = sheet.to_python(skip_empty_area=False)
    for (top, column), (bottom, last) in sheet.merged_cell_ranges if can_merge else ():
        for row in rows[top + 1 : bottom + 1] if column == last else ():
            row[column : column + 1] = rows[top][column : column + 1]
    return rows


def _read_parquet(path: Path, most_gb: float) -> Sheet:
    from arro3.io import read_parquet

    # The reader would meet this common fault with a panic, and print it.
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 4, 4))
        if file.read() != b"PAR1":
            raise _damaged(path, "It is cut short, or is not a Parquet file.")
    reader, batches, size = read_parquet(path), [], 0
    names = reader.schema.names
    for batch in reader:
        check_size(path, size := size + batch.nbytes, most_gb)
        batches.append(batch)
    rows: Sheet = [names]
    for batch in batches:
        cells = zip(*(column.to_pylist() for column in batch.columns), strict=True)
        rows += (["" if cell is None else cell for cell in row] for row in cells)
    return rows


def _damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} cannot be read. {cause} Save the table again.")


def _is_empty(sheet: Sheet) -> bool:
    return not any(_is_filled(cell) for row in sheet for cell in row)


def _header_row(rows: Sheet, keys: set[str]) -> tuple[int, list[str]]:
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
    return found + 1, [as_text(cell) for cell in top[found]]


def _key(cell: Any) -> str:
    return as_text(cell).lstrip("\ufeff").casefold()


def _is_filled(cell: Any) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


def _as_text(cell: Any) -> str:
    return cell if isinstance(cell, str) else as_text(cell)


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
