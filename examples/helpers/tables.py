"""Reading named columns of a CSV or TSV file in UTF-8, gzipped or not."""

import csv
import gzip
import re
import unicodedata
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd


class Table(NamedTuple):
    """Cells as text, by column, and the line on which each row ends."""

    columns: dict[str, list[str]]
    lines: list[int]


def read_table(path: Path, names: Sequence[str]) -> Table:
    """Skips empty rows and repeats of the header. Names match whatever their case."""
    tabs = path.name.lower().endswith((".tsv", ".tsv.gz"))
    remedy = (
        "Give each row one cell for each column. Cells that hold tabs or line breaks need CSV."
        if tabs
        else "Separate cells by commas, or by tabs in a .tsv file. Give each row one cell for each "
        "column, in double quotes if it holds a comma, a line break or a (doubled) quote."
    )
    try:
        with pd.read_csv(
            path,
            sep="\t" if tabs else ",",
            quoting=csv.QUOTE_NONE if tabs else csv.QUOTE_MINIMAL,  # GLUE has stray quotes
            encoding="utf-8-sig",
            header=None,  # or pandas renames repeated columns, and makes an index of extra cells
            engine="python",  # the C engine pads short rows with cells that look empty
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            chunksize=10_000,
        ) as reader:
            # A wrong header explains more than the ragged rows that follow from it.
            first = reader.get_chunk(1)
            header = [_text(cell, tabs) for cell in first.to_numpy().ravel()]
            places = {name: _place(path, name, header) for name in names}
            records = pd.concat([first, *reader]).to_numpy()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as CSV or TSV in UTF-8.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise ValueError(f"{path} is cut short or is not gzip. Unpack or fetch it anew.") from None
    except pd.errors.EmptyDataError:
        raise ValueError(f"{path} is empty. Export it with a header and rows.") from None
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(
            f"{path} has a ragged row, a stray quote or another separator ({error}). {remedy}"
        ) from None

    rows, line = {}, 0
    for record in records:
        row = [_text(cell, tabs) for cell in record if cell is not None]
        line += 1 + sum(cell.count("\n") for cell in record if cell)
        if any(row) and len(row) < len(header):
            raise ValueError(f"{path}, line {line}: {len(row)} of {len(header)} cells. {remedy}")
        if any(row) and list(map(_plain, row)) != list(map(_plain, header)):
            rows[line] = row
    if not rows:
        raise ValueError(f"{path} has no rows below its header. Export it with its rows.")
    columns = {name: [row[place] for row in rows.values()] for name, place in places.items()}
    if empty := [name for name, cells in columns.items() if not any(cells)]:
        raise ValueError(f"{path} has nothing in its column {empty[0]!r}. Fill it in.")
    return Table(columns, list(rows))


def _text(cell: str, tabs: bool) -> str:
    # Spreadsheets quote whole cells in TSV too.
    if tabs and re.fullmatch(r'"([^"]|"")*"', cell):
        cell = cell[1:-1].replace('""', '"')
    return unicodedata.normalize("NFKC", cell.strip().replace("\r\n", "\n"))


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


def _place(path: Path, name: str, header: list[str]) -> int:
    places = [place for place, cell in enumerate(header) if _plain(cell) == _plain(name)]
    if len(places) > 1:
        raise ValueError(f"{path} has two columns named {name!r}. Rename one.")
    if not places:
        raise ValueError(
            f"{path} has no column {name!r}: line 1 reads as {str(header)[:200]}. Begin the file "
            "with a header that names it, and separate cells by commas, or by tabs in a .tsv file."
        )
    return places[0]
