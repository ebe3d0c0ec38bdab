"""Tables as people save them."""

import gzip
import io

import numpy as np
import pandas as pd
import pytest

from keras_pacbayes.cli.tables import Table

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "label": RANDOM.choice(["café", "thé"], 40),
        "prediction": RANDOM.random(40).round(3),
        "site": RANDOM.choice(["Köln, Süd", " St John's", "a;b", '#1 "x"', "two\nlines"], 40),
        "weight": np.round(1.001 + np.arange(40), 3),
        "item": 900_000_001 + np.arange(40),
    }
)
TEXT = FRAME.to_csv(index=False)
SEMICOLONS = FRAME.to_csv(index=False, sep=";", decimal=",")
ROWS = "0,0.25\n1,0.75\n" * 6


def workbook(path, **sheets):
    with pd.ExcelWriter(path) as book:
        for name, frame in sheets.items():
            frame.to_excel(book, sheet_name=name, index=False)


SAVED = {
    "plain.csv": TEXT.encode(),
    "semicolons.csv": SEMICOLONS.encode("cp1252"),
    "unicode.txt": FRAME.to_csv(index=False, sep="\t", decimal=",").encode("utf-16"),
    "bars.csv": FRAME.to_csv(index=False, sep="|").encode(),
    "quoted_commas.csv": FRAME.to_csv(index=False, decimal=",").encode(),
    "BOM.CSV": FRAME.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig"),
    "capitals.csv": FRAME.rename(columns=lambda name: f"{name.upper()} ").to_csv(index=False),
    "title.csv": "Results, May 2024\n\n" + SEMICOLONS,
    "padded_title.csv": "Results,,,,\n,,,,\n" + TEXT + ",,,,\n\n",
    "label_in_title.csv": "label\n" + TEXT,
    "sep.csv": "sep=;\n" + SEMICOLONS,
    "index.csv": FRAME.to_csv(),
    "packed.csv.gz": gzip.compress(TEXT.encode()),
    "packed.csv.zip": lambda path: FRAME.to_csv(path, index=False),
    "book.xlsx": lambda path: FRAME.to_excel(path, startrow=2, startcol=1),
    "sheets.xlsx": lambda path: workbook(path, notes=pd.DataFrame({"by": ["us"]}), rows=FRAME),
    "columns.parquet": lambda path: FRAME.astype({"label": "category"}).to_parquet(path),
}


@pytest.fixture
def table(tmp_path):
    def table(content, name="t.csv", most_gb=8.0):
        if callable(content):
            content(tmp_path / name)
        else:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Table(tmp_path / name, most_gb, ["label", "y", "prediction"])

    return table


@pytest.mark.parametrize("name", SAVED)
def test_each_form_gives_the_same_cells(table, name):
    found = table(SAVED[name], name)
    for column in ("label", "site"):
        assert found.text(found.find(column, "")).tolist() == FRAME[column].tolist()
    for column in ("prediction", "weight", "item"):
        assert found.numbers(found.find(column, "")).tolist() == FRAME[column].tolist()
    scores = found.values(found.find("prediction", ""))
    assert list(map(float, scores)) == FRAME["prediction"].tolist()
    assert not found.cautions


def test_numbers_are_those_of_pandas(table):
    text = "big,fine,gaps,flag\n" + "".join(
        f"{2**60 + row},{RANDOM.normal()!r},{['', 'NA', ' 3'][row % 3]},{row % 2 == 0}\n"
        for row in range(30)
    )
    found = table(text)
    for name, column in pd.read_csv(io.StringIO(text)).items():
        np.testing.assert_array_equal(found.numbers(name), column)
    assert found.numbers("big").dtype == np.int64


def test_a_very_long_cell(table):
    found = table("label,text\n0," + "word " * 200_000 + "\n" + "1,four\0\n" * 9)
    assert [len(cell) for cell in found.text("text")] == [10**6] + [5] * 9


def test_empty_rows_among_the_others_are_counted(table):
    assert "2 empty rows" in table(f"label,prediction\n{ROWS}\n,\n{ROWS}").cautions[0]


def test_a_label_that_is_spelt_like_a_column_is_no_header(table):
    assert table("a,b,truth\n1,2,y\n3,4,n\n").columns == ["a", "b", "truth"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"label,prediction\n{ROWS}Total,6\n", "row 14 holds totals"),
        (f"Title\nlabel,prediction\n{ROWS}6,6.0\n", "row 15 holds totals"),
        (f"label,prediction\n{ROWS}Mean,\n", "row 14 holds totals"),
        (f"label,prediction\n{ROWS}\ufeffLabel,Prediction\n{ROWS}", "row 14 repeats the column"),
        (f"label,prediction\n{ROWS}prediction,label\n{ROWS}", "row 14 repeats the column"),
        ("label,prediction\n" + f"{ROWS}Subtotal,6\n" * 2 + ROWS, "row 14 holds totals"),
        (f"label,prediction\n1\n{ROWS}", "row 2 has fewer cells"),
        (f"label,prediction\n{ROWS}1,0,5\n", "row 14 has more cells"),
        ("label,prediction\n" + "1,0,5\n" * 9, "decimal comma"),
        (f'label,prediction\n0,"0.5\n{ROWS}', "row 2 cannot be read"),
        (f'label,prediction\n0,"0.5\n{ROWS}1,7"\n', "a quote in row 2"),
        (f'label,prediction\n{ROWS}1,"0,8"\n', "row 14 of column 'prediction' is '0,8'"),
        (f"label,prediction\n{ROWS}1,about 0.8\n", "row 14 .* must be a number"),
        ("label,prediction\n0,15%\n1,80%\n", "percent signs"),
        ("label;prediction\n0;1.234\n1;987\n", "row 2 .* or a thousands separator"),
        ("label\tprediction\n0\t12\n1\t1,234\n", "row 3 .* or a thousands separator"),
        ("label;prediction;b\n0;1.234;0,5\n1;987;0,25\n", "thousands separator"),
        ("label;prediction\n0;0,5\n1;1.234\n", "row 3 .* must be a number"),
        ("label,prediction,label\n0,1,0\n", "several columns named 'label'"),
        ("label,prediction\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(table, content, message):
    with pytest.raises(ValueError, match=message):
        table(content).values("prediction")


@pytest.mark.parametrize("name", ["packed.csv.gz", "book.xlsx", "columns.parquet"])
def test_a_file_that_is_cut_short(table, tmp_path, name):
    table(SAVED[name], name)
    with pytest.raises(ValueError, match="cannot be read"):
        table((tmp_path / name).read_bytes()[:200], name)


def test_of_two_tables_in_a_workbook_neither_is_chosen(table):
    with pytest.raises(ValueError, match="'train', 'test'"):
        table(lambda path: workbook(path, train=FRAME, test=FRAME), "t.xlsx")


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.xlsx", "t.parquet"])
def test_the_limit_is_on_the_unpacked_size(table, name):
    frame = pd.DataFrame({"label": np.zeros(3000, int), "prediction": 0.123456789})
    write = {"xlsx": frame.to_excel, "parquet": frame.to_parquet}.get(name[2:], frame.to_csv)
    with pytest.raises(ValueError, match="raise --max-gb"):
        table(write, name, 40_000 / 2**30)


def test_a_merged_cell_holds_for_each_of_its_rows(table):
    frame = FRAME.assign(patient=np.arange(40) // 4).set_index(["patient", "item"])
    assert table(frame.to_excel, "t.xlsx").numbers("patient").tolist() == [*np.arange(40) // 4]
