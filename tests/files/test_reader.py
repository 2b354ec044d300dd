import gzip
from contextlib import suppress
from datetime import date

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_kmeans import Feature, KMeansError

PLAIN = "a,b,c\n1,2.5,x\n3,4.5,y\n5,6.5,z\n"
VALUES = {"a": [1, 3, 5], "b": [2.5, 4.5, 6.5]}
LINES = '{"a": 1, "b": 2.5}\n{"b": "4.5", "a": 3, "c": null}\n{"a": 5, "b": 6.5}\n'
MANY_ROWS = "a,b,c\n" + "1,2.5,x\n" * 25_000

LAYOUTS = {
    "semicolons and decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "tabs": PLAIN.replace(",", "\t"),
    "Windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "empty rows": PLAIN.replace("x\n", "x\n\n,,\n   \n") + ",,\n\n",
    "empty lines above the header": "\n\n" + PLAIN,
    "header in capitals with spaces": PLAIN.replace("a,b", "A , B"),
    "a separator at each line's end": PLAIN.replace("\n", ",\n"),
    "apostrophes": PLAIN.replace("x", "'x").replace("y", "y'"),
    "a row that looks like a comment": "c,a,b\nx,1,2.5\n#y,3,4.5\nz,5,6.5\n",
    "mixed line ends": PLAIN.replace("x\n", "x\r\n").replace("y\n", "y\r"),
    "a title": "Sales, by region\n\n" + PLAIN,
    "a padded title of two lines": '"Sales\nof May",,\n,,\n' + PLAIN,
    "a line that names the separator": "sep=;\n" + PLAIN.replace(",", ";"),
    "a title that names a column": "a\n" + PLAIN,
    "a header with more commas than separators": "a;b;c, in kg, net, dry\n1;2,5;x\n3;4,5;y\n5;6,5;z\n",
    "R's write.table": '"a" "b" "c"\n"1" 1 2.5 "x y"\n"2" 3 4.5 NA\n"3" 5 6.5 "z"\n',
    "quotes everywhere, and an empty row": '"a","b"\n"1","2.5"\n"",""\n"3","4.5"\n"5","6.5"\n',
    "a title with quotation marks": '"Sales" of 5" pipes\n\n\n' + PLAIN,
    "a title with an inch": 'Sales of 5" pipes\n   \n' + PLAIN,
    "a title after a space": ' "Sales\nof" pipes\n' + PLAIN,
    "a header with an inch": PLAIN.replace("c", 'c 5"'),
    "a header with odd quotes": PLAIN.replace("c", '"c" 5').replace("y", '"y"'),
    "a header of two lines": PLAIN.replace("c", '"c\nin kg"'),
    "a space after each comma": PLAIN.replace(",", ", ").replace("x", '"x"').replace("c", '"c"'),
    "a line break in quotes": PLAIN.replace("x", '"x\n""7"",8"'),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_row_is_read_whatever_the_layout(read_file, layout):
    assert read_file(LAYOUTS[layout]) == VALUES


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("DATA.CSV.GZ", gzip.compress(PLAIN.encode()), {}),
        ("data.csv.zst", pa.compress(PLAIN.encode(), "zstd", asbytes=True), {}),
        ("data.jsonl.gz", gzip.compress(LINES.encode()), {}),
        ("data.txt", PLAIN.replace(",", "\t").encode("utf-16"), {"encoding": "utf-16"}),
        ("data.csv", PLAIN.replace("x", "é").encode("cp1252"), {"encoding": "cp1252"}),
        ("data.csv", "b,a,c\n\n" + PLAIN, {"skip_lines": 2}),
        ("data.csv", PLAIN.replace("x", r'"x \"y\", \\"'), {"escape": "\\"}),
        ("data.txt", PLAIN.replace(",", " "), {"separator": " "}),
        ("data.csv", "1;2,5\n3;4,5\n5;6,5\n", {"header": "a,b"}),
        ("data.txt", "a\tb\nx\t1\t2.5\ny\t3\t4.5\nz\t5\t6.5\n", {"header": "row,a,b", "skip_lines": 1}),
    ],
    ids=[
        "gzip",
        "zstd",
        "JSON Lines",
        "UTF-16",
        "Windows-1252",
        "a wide title",
        "Spark",
        "spaces",
        "no header",
        "row names",
    ],
)
def test_formats_and_encodings_give_the_same_values(read_file, name, content, options):
    assert read_file(content, name=name, **options) == VALUES


def test_json_keys_that_differ_only_in_case_keep_their_values(read_file):
    assert read_file('{"a": 1, "A": 2}\n', ["a", "A_1"], name="data.jsonl") == {"a": [1], "A_1": [2]}


def test_a_path_is_not_a_pattern(read_file, tmp_path):
    (tmp_path / "it's1.csv").write_text("a,b\n9,9\n")
    assert read_file(PLAIN, name="it's[1].csv") == VALUES


def test_a_header_of_numbers_is_still_the_header(read_file):
    assert read_file("2019,2020\n1,2\n3,4\n", ["2020"]) == {"2020": [2, 4]}


def test_columns_in_sql_are_loaded_as_it_spells_them(read_file):
    columns = read_file(
        "A,fare amount,c\n1,2,x\n", [Feature(expression="a * `Fare amount`")], spec={"where": "a != 'c'"}
    )
    assert columns == {"a": [1], "Fare amount": [2]}


MALFORMED_FILES = {
    "a long last line": (PLAIN + "7,8,5,w\n", "Line 5 .* more fields .*'7,8,5,w'"),
    "a short line after the sniffed sample": (MANY_ROWS + "3,4\n", "Line 25,002 .* fewer fields"),
    "decimal commas without quotes": ("a,b\n1,5,2,5\n3,5,4,5\n", "Line 2 .* more fields"),
    "a title as wide as the header": ("Sales,of,May\n" + PLAIN, "no column 'a'.* --skip-lines"),
    "no header": ("1,2\n3,4\n", "no column 'a'.* --header"),
    "values that are named as the columns": ("x,y\na,b\n1,2\n", "no column 'a'"),
    "spaces": (PLAIN.replace(",", " "), "--separator ' '"),
    "an open quote in the header": (PLAIN.replace("c", '"c').replace("y", '"y"'), "quotation mark"),
    "row names": ("a\tb\nx\t1\t2\n", "Line 2 .* --header"),
    "Spark's escapes": (PLAIN.replace("y", r'"say \"y\""'), "Line 3 .* --escape"),
    "another encoding far down": (MANY_ROWS.encode() + "1,2€,x\n".encode("cp1252"), "--encoding cp1252"),
    "an open quote": (PLAIN.replace("x", '"x'), "quotation mark"),
    "a repeated column": ("a,b,b\n1,2,3\n", "2 columns named 'b'"),
    "another encoding": (PLAIN.replace("y", "é").encode("cp1252"), "--encoding"),
    "nothing": ("", "data.csv is empty"),
    "no file": (None, "no such file: .*data.csv"),
}


@pytest.mark.parametrize("case", MALFORMED_FILES)
def test_a_malformed_line_is_reported_and_never_skipped(read_file, case):
    content, message = MALFORMED_FILES[case]
    with pytest.raises(KMeansError, match=message):
        read_file(content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.xlsx", "PK", "data.xlsx cannot be read"),
        ("data.parquet", PLAIN, "data.parquet cannot be read"),
        ("data.jsonl", LINES + '{"a": 7,\n', "data.jsonl cannot be read"),
        ("data.csv.gz", gzip.compress(MANY_ROWS.encode())[:-60], "data.csv.gz"),
        ("data.csv.zst", pa.compress(MANY_ROWS.encode(), "zstd", asbytes=True)[:-3], "data.csv.zst cannot be read"),
    ],
    ids=["workbook", "not Parquet", "cut JSON", "cut gzip", "cut zstd"],
)
def test_a_corrupt_file_is_rejected(read_file, name, content, message):
    with pytest.raises(KMeansError, match=message):
        read_file(content, name=name)


def test_a_workbook_gives_the_values_of_its_cells(read_file, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    for row in [["Sales"], [], ["id", "a", "day"], [7, 1.234, date(2024, 1, 2)], [8, None, date(2024, 1, 3)]]:
        (workbook["May"] if "May" in workbook else workbook.create_sheet("May")).append(row)
    workbook.save(tmp_path / "data.xlsx")
    columns = read_file(None, ["a", "day"], "data.xlsx", {"id_column": "id"}, sheet="May")
    assert columns == {"id": [7, 8], "a": [1.234, None], "day": [date(2024, 1, 2), date(2024, 1, 3)]}
    for sheet, message in [(None, "no column 'a'.* --sheet"), ("June", "no sheet 'June'. It has Sheet, May")]:
        with pytest.raises(KMeansError, match=message):
            read_file(None, ["a"], "data.xlsx", sheet=sheet)


WRITERS = {
    "csv": lambda path, a: path.write_text(f"a\r\n{a}\r\n"),
    "json": lambda path, a: path.write_text(f'{{"a": {a}}}'),
    "snappy.parquet": lambda path, a: pq.write_table(pa.table({"a": [a]}), path),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_directory_or_a_pattern_is_read_as_one_table(read_file, tmp_path, suffix):
    for directory, value in [("zip=01", 1), ("zip=02", 2.5), ("_temporary", 9)]:
        (tmp_path / "_out" / directory).mkdir(parents=True)
        WRITERS[suffix](tmp_path / "_out" / directory / f"part-0.{suffix}", value)
    for name, content in [("_SUCCESS", "{}"), ("zip=01/.part-0.crc", "crc"), (f"zip=01/part-1.{suffix}", "")]:
        (tmp_path / "_out" / name).write_text(content)
    for name in ("_out", "_out/*/*"):
        assert read_file(None, ["a"], name, {"id_column": "zip"}) == {"zip": ["01", "02"], "a": [1, 2.5]}


@pytest.mark.parametrize(
    ("name", "message"),
    [("2.csv", "2.csv has another header"), ("2.json", "several formats"), ("_delta_log", "Delta table")],
)
def test_a_directory_of_inconsistent_files_is_rejected(read_file, tmp_path, name, message):
    (tmp_path / "1.csv").write_text("a,b\n1,2\n")
    (tmp_path / name).write_text("b,a\n1,2\n")
    with pytest.raises(KMeansError, match=message):
        read_file(None, name=".")


def test_a_separator_at_the_end_of_a_row_is_not_taken_for_a_row_name(read_file):
    with suppress(KMeansError):  # some releases of DuckDB refuse the line
        assert read_file('"a","b"\n"1",2,\n') == {"a": [1], "b": [2]}


def test_a_bare_na_is_missing_only_where_text_is_quoted(read_file):
    assert read_file('"","a"\n"1","DE"\n"2",NA\n"3","NA"\n', ["a"]) == {"a": ["DE", None, "NA"]}
    assert read_file('a,b\nDE,"x, y"\nNA,z\n', ["a"]) == {"a": ["DE", "NA"]}


def test_fields_of_json_objects_are_columns(read_file):
    lines = '{"m": {"a": 1.5, "n": {"it\'s": "2,5"}}}\n{"m": null}\n'
    assert read_file(lines, ["m.a", "m.n.it's"], "data.jsonl") == {"m.a": [1.5, None], "m.n.it's": [2.5, None]}
    with pytest.raises(KMeansError, match=r"the column m\.a"):
        read_file(lines, ["m"], "data.jsonl")
