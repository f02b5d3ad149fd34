"""One table from workbooks, from JSON in any of pandas' layouts, and from many files."""

import io
import json
import zipfile

import openpyxl
import pandas as pd
import pytest

from jaxrl.data import DataWarning, load
from tests.data.test_tables import CLEAN
from tests.datasets import assert_same

HEADER, *ROWS = CLEAN.splitlines(keepends=True)


@pytest.fixture
def frame():
    return pd.read_csv(io.StringIO(CLEAN))


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("orient", ["table", "split", "columns", "index", "records", "list", "api"])
def test_json_that_is_one_value(read, frame, orient, indent):
    records = json.loads(frame.to_json(orient="records"))
    if orient == "list":
        text = json.dumps({name: [row[name] for row in records] for name in frame}, indent=indent)
    elif orient == "api":
        text = json.dumps({"count": 4, "results": records}, indent=indent)
    else:
        text = frame.to_json(orient=orient, indent=indent)
    assert_same(read(text), read(CLEAN))


def test_a_workbook(read, frame, tmp_path):
    with pd.ExcelWriter(tmp_path / "log.xlsx") as book:
        pd.DataFrame({"About": ["Decisions, by week"]}).to_excel(book, sheet_name="Cover")
        frame.to_excel(book, sheet_name="Log", startrow=2, startcol=1, index=False)
    data = load(tmp_path / "log.xlsx")
    assert_same(data, read(CLEAN))
    assert "the sheet 'Log' is read, and not 'Cover'" in str(data)

    book = openpyxl.load_workbook(tmp_path / "log.xlsx")
    book.copy_worksheet(book["Log"])
    book.save(tmp_path / "log.xlsx")
    with pytest.raises(ValueError, match="'Log', 'Log Copy' all look like logs"):
        load(tmp_path / "log.xlsx")
    del book["Log Copy"]
    book["Log"]["H5"] = "lost"
    book.save(tmp_path / "log.xlsx")
    with pytest.raises(ValueError, match=r"reward is 'lost' at row 1 \(line 5\)"):
        load(tmp_path / "log.xlsx")


MERGED = """\
episode,step,x,y,action,reward,terminated
a,0,1,1,mail,2,0
a,1,3,4,mail,0,1
b,0,5,6,call,1,0
b,1,5,7,wait,1,1
"""


def test_a_merged_cell_stands_for_all_that_it_covers(read, tmp_path):
    frame = pd.read_csv(io.StringIO(MERGED)).set_index(["episode", "step"])
    frame.to_excel(tmp_path / "log.xlsx", startrow=2)  # It merges each episode's ids.
    book = openpyxl.load_workbook(tmp_path / "log.xlsx")
    book.active["A1"] = "reward"
    for area in ("A1:F2", "C4:D4", "E4:E5", "C6:C7", "H20:I30"):
        book.active.merge_cells(area)
    book.save(tmp_path / "log.xlsx")
    assert book.active["A5"].value is None
    assert_same(load(tmp_path / "log.xlsx"), read(MERGED))


def test_so_does_one_of_libreoffice(read, tmp_path):
    def cell(value, attributes=""):
        kind = "string" if isinstance(value, str) else f'float" office:value="{value}'
        opening = f'<table:table-cell office:value-type="{kind}" {attributes}>'
        return f"{opening}<text:p>{value}</text:p></table:table-cell>"

    down, covered = 'table:number-rows-spanned="2"', "<table:covered-table-cell/>"
    across, twice = 'table:number-columns-spanned="2"', 'table:number-columns-repeated="2"'
    rows = [
        [cell(name, down) for name in MERGED.split()[0].split(",")],
        [covered] * 7,
        [cell("a", down), cell(0), cell(1, across), covered, cell("mail", down), cell(2), cell(0)],
        [covered, cell(1), cell(3), cell(4), covered, cell(0), cell(1)],
        [cell("b", down), cell(0), cell(5, down), cell(6), cell("call"), cell(1), cell(0)],
        [covered, cell(1), covered, cell(7), cell("wait"), cell(1), cell(1)],
    ]
    margin = f"<table:table-cell {twice}/>"
    body = '<table:table-row table:number-rows-repeated="3"><table:table-cell/></table:table-row>'
    body += "".join(f"<table:table-row>{margin}{''.join(row)}</table:table-row>" for row in rows)
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(tmp_path / "log.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr(
            "content.xml",
            f"<office:document-content {spaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="Log">{body}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    assert_same(load(tmp_path / "log.ods"), read(MERGED))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_parts_are_one_table(read, frame, tmp_path, suffix):
    folder = tmp_path / "parts"
    folder.mkdir()
    paths = [folder / f"part-{i}.{suffix}" for i in (2, 3, 10)]
    for path, rows in zip(paths, [frame[:1], frame[:0], frame[1:]], strict=True):
        getattr(rows, f"to_{suffix}")(path, index=False)
    for other in ("_SUCCESS", ".part-2.csv.crc", "README.md", "_committed.json", "metadata.json"):
        (folder / other).write_text("{}")
    unordered = {"episode": None, "step": None, "terminated": None}
    for given in (folder, str(folder / f"*.{suffix}"), paths, tuple(map(str, paths))):
        assert_same(load(given), read(CLEAN))
        assert_same(load(given, columns=unordered), read(CLEAN, columns=unordered))


def test_a_column_in_the_names_of_folders(read, frame, tmp_path):
    frame.to_parquet(tmp_path / "parts", partition_cols=["city"])
    assert "city" in load(tmp_path / "parts" / "city=Oslo").spec.observation.names
    options = {"columns": {"features": ["age", "city"]}}
    assert_same(load(tmp_path / "parts", **options), read(CLEAN, **options))
    assert_same(load(tmp_path / "parts" / "*" / "*.parquet", **options), read(CLEAN, **options))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (HEADER + ROWS[1].replace("-1.5", "lost"), r"'lost' at row 1 \(2.csv, line 2\)"),
        (HEADER + "1,2\n", "2.csv: line 2 has 2 cells"),
        (HEADER + ROWS[0], r"2.csv, line 2.*1.csv, line 2.* load them one by one"),
        (ROWS[1], "2.csv: it has a header, but no rows"),
        ("item,price\n1,2\n", "2.csv shares no column with 1.csv"),
    ],
    ids=range(5),
)
def test_a_fault_names_its_part(tmp_path, second, message):
    (tmp_path / "1.csv").write_text(HEADER + ROWS[0])
    (tmp_path / "2.csv").write_text(second)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_parts_that_may_not_belong_together(tmp_path):
    (tmp_path / "1.csv").write_text("episode,x,action\n0,1,a\n1,1,a\n")
    (tmp_path / "2.csv").write_text("episode,action\n2,a\n")
    with pytest.warns(DataWarning, match="2.csv lacks x"):
        load(tmp_path, endings="terminated")
    (tmp_path / "2.csv").write_text("episode,x,action\n0,1,a\n")
    with pytest.raises(ValueError, match="an earlier file"):
        load(tmp_path, endings="terminated")


@pytest.mark.parametrize("header", ["episode,action", "done,action"])
def test_a_file_for_each_episode_is_not_merged_without_a_word(tmp_path, header):
    for name in ("1.csv", "2.csv"):
        (tmp_path / name).write_text(f"{header}\n0,a\n0,b\n")
    with pytest.raises(ValueError, match=r"2.csv, line 2\) would go on"):
        load(tmp_path, endings="terminated")


def test_folders_that_hold_rows_twice(frame, tmp_path):
    frame.to_csv(tmp_path / "log.csv")
    frame.to_parquet(tmp_path / "log.parquet")
    with pytest.raises(ValueError, match="one table in two formats"):
        load(tmp_path)
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="is a Delta table"):
        load(tmp_path)


def test_lists_and_patterns_that_name_nothing_or_too_much(tmp_path):
    (tmp_path / "1.csv").write_text(CLEAN)
    with pytest.raises(FileNotFoundError, match=r"no file or folder .*\*\.tsv"):
        load(tmp_path / "*.tsv")
    with pytest.raises(ValueError, match="empty list"):
        load([])
    with pytest.raises(ValueError, match=r"1\.csv twice"):
        load([tmp_path / "1.csv", tmp_path])
