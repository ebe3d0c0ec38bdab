"""Reading named columns of a CSV or TSV file, as people and spreadsheets save them."""

import codecs
import csv
import gzip
import io
import re
import unicodedata
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_DELIMITERS = "\t,;|"
_LINES_BEFORE_HEADER = 20


class Table(NamedTuple):
    """Cells as text, by column, and the line on which each row ends."""

    columns: dict[str, list[str]]
    lines: list[int]


def read_table(path: Path, names: Sequence[str]) -> Table:
    """Skips anything above the header, and empty rows. Names match whatever their case."""
    lines = list(io.StringIO(_decoded(path), newline=None))
    first, delimiter, header = _find_header(path, lines, [_plain(name) for name in names])
    rows = _rows(path, lines, first + 1, delimiter, header)
    if not rows:
        raise ValueError(f"{path} has no rows below its header.")
    columns = {
        name: [unicodedata.normalize("NFKC", row[header.index(_plain(name))]) for _, row in rows]
        for name in names
    }
    if empty := [name for name, cells in columns.items() if not any(cells)]:
        raise ValueError(f"{path} has nothing in its column {empty[0]!r}.")
    return Table(columns, [line for line, _ in rows])


def _decoded(path: Path) -> str:
    raw = path.read_bytes()
    try:
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return raw.decode("utf-16")
        try:
            return raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = raw.decode("cp1252")
            print(f"{path} is not UTF-8, and is read as Windows-1252.")
            return text
    except (UnicodeDecodeError, EOFError, zlib.error, gzip.BadGzipFile):
        raise ValueError(f"{path} is cut short or is not text. Save it as CSV in UTF-8.") from None


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


def _find_header(path: Path, lines: list[str], names: list[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:_LINES_BEFORE_HEADER]):
        for delimiter in _DELIMITERS:
            cells = csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
            header = [_plain(cell) for cell in next(cells, [])]
            if set(names) <= set(header):
                if repeated := [name for name in names if header.count(name) > 1]:
                    raise ValueError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
                return number, delimiter, header
    raise ValueError(
        f"{path} has no header with the columns {names}. It begins {''.join(lines[:1])[:80]!r}. "
        "Add a header, or name the right columns."
    )


def _rows(
    path: Path, lines: list[str], start: int, delimiter: str, header: list[str]
) -> list[tuple[int, list[str]]]:
    # Many TSV files have no quoting, and there a stray quote would swallow the rows after it.
    tabs = {line.count("\t") for line in lines[start:] if line.strip()}
    unquoted = delimiter == "\t" and tabs == {len(header) - 1}
    reader = csv.reader(
        lines[start:],
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    width, rows = max(i for i, name in enumerate(header) if name) + 1, []
    try:
        for cells in reader:
            row = [(_unwrapped(cell) if unquoted else cell).strip() for cell in cells]
            if not any(row) or [_plain(cell) for cell in row] == header:
                continue
            if len(row) < width or any(row[len(header) :]):
                raise csv.Error(f"{len(row)} cells under {len(header)} columns")
            rows.append((start + reader.line_num, row))
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {start + reader.line_num}: {error}. Remove the line if it is no row, "
            f"and put cells that hold {delimiter!r} or quotes in double quotes."
        ) from None
    return rows


def _unwrapped(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', cell) else cell
