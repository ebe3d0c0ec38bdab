"""From the file of a table, in any format, to its rows of cells.

A library is imported only for a file that needs it, so that a plain CSV file is read quickly.
"""

import bz2
import csv
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from keras_pacbayes._support.text import first_cause
from keras_pacbayes.cli import limits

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


class Sheet(NamedTuple):
    """Cells are text, or whatever type the format stores. A blank one is ""."""

    rows: list[list[Any]]
    name: str = ""
    delimiter: str | None = None


def is_table(path: Path) -> bool:
    if path.suffix.lower() in _PACKED:
        return Path(path.stem).suffix.lower() in _TEXT
    return path.suffix.lower() in (*_TEXT, *_WORKBOOKS, *_PARQUET)


def read_sheets(path: Path, most_gb: float) -> list[Sheet]:
    limits.check_size(path, path.stat().st_size, most_gb)
    suffix = path.suffix.lower()
    if suffix in _WORKBOOKS:
        return _read_workbook(path, most_gb)
    if suffix in _PARQUET:
        return [_read_parquet(path, most_gb)]
    return [_read_text(path, _unpacked(path, most_gb) if suffix in _PACKED else path.read_bytes())]


def _unpacked(path: Path, most_gb: float) -> bytes:
    try:
        with _PACKED[path.suffix.lower()](path) as file:
            # Measured before any of it is kept, so that a refusal needs no memory.
            while file.read(2**22):
                limits.check_size(path, file.tell(), most_gb)
            file.seek(0)
            return file.read()
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise _damaged(path, first_cause(error)) from None


def _only_member(archive: zipfile.ZipFile) -> Any:
    names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise ValueError(f"{archive.filename} holds {len(names)} files. Unpack the table first.")
    return archive.open(names[0])


def _read_text(path: Path, raw: bytes) -> Sheet:
    text = _decoded(path, raw)
    delimiter = _delimiter(_first_lines(text))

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
    return Sheet(rows, delimiter=delimiter)


def _decoded(path: Path, raw: bytes) -> str:
    if raw.isascii() and b"\0" not in raw:
        return raw.decode()
    import chardet

    encoding = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)["encoding"]
    try:
        return raw.decode(encoding or "utf-8")
    except UnicodeError:
        raise _damaged(path, "It is not text in UTF-8, UTF-16 or Windows-1252.") from None


def _delimiter(lines: str) -> str:
    if {*lines} & {*_DELIMITERS} <= {","}:
        return ","
    import clevercsv

    dialect = clevercsv.Detector().detect(lines, delimiters=_DELIMITERS)
    return (dialect and dialect.delimiter) or ","


def _first_lines(text: str) -> str:
    """Whole lines, since half of one would look like a row of another width."""
    lines = text[:400_000].replace("\0", "").splitlines(keepends=True)[:100]
    while len(lines) > 6 and sum(map(len, lines)) > 10_000:
        lines.pop()
    return "".join(lines)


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


def _read_workbook(path: Path, most_gb: float) -> list[Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook

    if zipfile.is_zipfile(path):
        limits.check_archive(path, most_gb)
    try:
        with CalamineWorkbook.from_path(path) as book:
            can_merge = path.suffix.lower() != ".ods"
            return [_sheet(book, name, can_merge) for name in book.sheet_names]
    except (CalamineError, OSError) as error:
        raise _damaged(path, first_cause(error)) from None


def _sheet(book: Any, name: str, can_merge: bool) -> Sheet:
    """A cell that is merged over several rows, as pandas saves an index, holds for each."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=can_merge)
    rows = sheet.to_python(skip_empty_area=False)
    for (top, column), (bottom, last) in sheet.merged_cell_ranges if can_merge else ():
        for row in rows[top + 1 : bottom + 1] if column == last else ():
            row[column : column + 1] = rows[top][column : column + 1]
    return Sheet(rows, name)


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
        limits.check_size(path, size := size + batch.nbytes, most_gb)
        batches.append(batch)
    rows: list[list[Any]] = [names]
    for batch in batches:
        cells = zip(*(column.to_pylist() for column in batch.columns), strict=True)
        rows += (["" if cell is None else cell for cell in row] for row in cells)
    return Sheet(rows)


def _damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} cannot be read. {cause} Save the table again.")
