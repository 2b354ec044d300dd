from datetime import UTC, date, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_kmeans import Feature, KMeansError
from airflow_kmeans.files.inference import SAMPLE_CELL_COUNT


def format_csv(*cells, separator=";"):
    return f"a{separator}b\n" + "".join(f'"{cell}"{separator}x\n' for cell in cells)


@pytest.mark.parametrize(
    ("cells", "options", "values"),
    [
        (["1,234.5", "1,234", "12"], {}, [1234.5, 1234, 12]),
        (["1.234,5", "1.234", "1\u00a0234,5"], {}, [1234.5, 1234, 1234.5]),
        (["1,234", "12"], {"decimal": ","}, [1.234, 12]),
        (["1,234", "12"], {"decimal": "."}, [1234, 12]),
        (["\u22121.5", " 2 ", "1e3", "007"], {}, [-1.5, 2, 1000, 7]),
        (["1", "NA", "", "#N/A", "nan"], {}, [1, None, None, None, None]),
        (["1", "-999", "?"], {"missing_text": ("?", "-999")}, [1, None, None]),
        (["9007199254740993"], {}, [2**53 + 1]),
        (["TRUE", "false"], {}, [True, False]),
        (["[1, 2.5]", ""], {}, [[1, 2.5], []]),
        (["[1. 2.]", "[ 1 -2\n 3e0 ]"], {}, [[1, 2], [1, -2, 3]]),
        (["12/1/10"], {"date_format": "%m/%d/%y"}, [datetime(2010, 12, 1, tzinfo=UTC)]),
        (["20240201"], {"date_format": "%Y%m%d"}, [datetime(2024, 2, 1, tzinfo=UTC)]),
        (["2024-01-02  ", "2024/1/3"], {}, [date(2024, 1, 2), date(2024, 1, 3)]),
        (["2024-01-02T03:00+02:00", "2024-01-02 01:00"], {}, [datetime(2024, 1, 2, 1, tzinfo=UTC)] * 2),
        (["01/02/2024"], {"date_format": "%d/%m/%Y"}, [datetime(2024, 2, 1, tzinfo=UTC)]),
        (["9E", "AA", " AA ", "NA", "e\u0301"], {}, ["9E", "AA", "AA", "NA", "é"]),
    ],
)
def test_unambiguous_text_is_parsed(read_file, cells, options, values):
    assert read_file(format_csv(*cells), ["a"], **options) == {"a": values}


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2", "about 3"], "row 4 .* 'about 3' among its numbers.* --missing-text"),
        (["unknown", "unknown", "3"], "row 2 .* 'unknown' among its numbers"),
        (["1", "#DIV/0!"], "'#DIV/0!' among its numbers"),
        (["1", "(2)"], r"'\(2\)' among its numbers"),
        (["12 kg", "3 kg"], "'12 kg', which is not a plain number.* --category"),
        (["$12", "USD 3"], r"'\$12', which is not a plain number"),
        (["2024_01", "2024_02"], "'2024_01', which is not a plain number"),
        (["[1. 2.]", "[1. ... 9.]"], "row 3 .* cut short by '...'"),
        (["[1. ... 9.]"], "cut short by '...'"),
        (["[1, 2]", "[1, x]"], "among its lists of numbers"),
        (["1,234", "12"], "'1,234'.* --decimal"),
        (["1.234", "12"], "'1.234'.* --decimal"),
        (["1.5", "2.5", "3,5"], "row 4 .* '3,5', but the column's decimal mark is '.'"),
        (["01/02/2024", "03/04/2024"], "'01/02/2024'.* --date-format"),
        (["2024-01-02", "2024-02-30"], "'2024-02-30' among its dates"),
    ],
)
def test_ambiguous_text_is_rejected_with_its_row_and_the_fix(read_file, cells, message):
    with pytest.raises(KMeansError, match=message):
        read_file(format_csv(*cells), ["a"])


def test_three_decimals_are_decimals_between_commas_unless_another_column_says_otherwise(read_file):
    assert read_file("a,b\n1.234,1.5\n")["a"] == [1.234]
    with pytest.raises(KMeansError, match="--decimal"):
        read_file('a,b\n1.234,"1,5"\n')


@pytest.mark.parametrize("cells", [["12/1/10 8:26"], ["12/1/2010 8:26", "12/1/10 8:26"]])
def test_a_year_of_two_digits_is_not_read_as_one_of_four(read_file, cells):
    with pytest.raises(KMeansError, match=r"'12/1/10 8:26'.*%y"):
        read_file(format_csv(*cells), ["a"], date_format="%m/%d/%Y %H:%M")


def test_a_profile_column_of_postcodes_keeps_its_text(read_file):
    columns = read_file(
        "a,b,c\n" + "1,10001,3\n" * SAMPLE_CELL_COUNT + "1,02139,4\n", ["a"], spec={"profile": {"columns": ["b", "c"]}}
    )
    assert (columns["b"][-2:], columns["c"][-2:], read_file.warnings) == (["10001", "02139"], [3, 4], [])


@pytest.mark.parametrize(
    ("sampled_cell", "late_cell"), [("1", "oops"), ("x", "7"), ("2024-01-01", "soon"), ("1", "1,234")]
)
def test_an_invalid_cell_after_the_sample_is_rejected(read_file, sampled_cell, late_cell):
    with pytest.raises(KMeansError, match=f"row {SAMPLE_CELL_COUNT + 2:,} .* '{late_cell}'|row 2 .* 'x'"):
        read_file(format_csv(*[sampled_cell] * SAMPLE_CELL_COUNT, late_cell), ["a"])


@pytest.mark.parametrize(
    ("sampled_cell", "late_cell", "values"),
    [
        ("1", "2.5", [1, 2.5]),
        ("1", '"2,5"', [1, 2.5]),
        ("1.5", '"1,234"', [1.5, 1234]),
        ("1.5", "NA", [1.5, None]),
        ('"1,234"', '"1,5"', [1.234, 1.5]),
        ("", "x", [None, "x"]),
        ("true", "maybe", ["true", "maybe"]),
    ],
)
def test_a_cell_after_the_sample_changes_the_inferred_type(read_file, sampled_cell, late_cell, values):
    assert read_file("a,b\n" + f"{sampled_cell},0\n" * SAMPLE_CELL_COUNT + f"{late_cell},0\n")["a"][-2:] == values


def test_a_thousand_columns_fit_in_the_memory(read_file):
    names = [f"pixel{index}" for index in range(1000)]
    columns = read_file("\n".join(map(",".join, [names, ["0.5"] * 1000, ["NA"] * 1000])), names)
    assert columns == {name: [0.5, None] for name in names}


def test_json_dates_are_not_guessed(read_file):
    with pytest.raises(KMeansError, match=r"'01-02-2024'.* --date-format"):
        read_file('{"a": "01-02-2024"}\n', ["a"], name="data.jsonl")


def test_ids_and_categories_keep_their_text(read_file):
    columns = read_file("a,b\n007,1\n7,2a\n", [Feature(column="b", category=True)], spec={"id_column": "a"})
    assert columns == {"a": ["007", "7"], "b": ["1", "2a"]}


def test_a_column_that_only_sql_uses_stays_text_with_a_warning(read_file):
    assert read_file("a,b\n1,2\n3,4 kg\n", ["a"], spec={"where": "b != ''"})["b"] == ["2", "4 kg"]
    assert "'4 kg'" in read_file.warnings[0]


def test_two_spellings_of_a_category_cause_a_warning(read_file):
    assert read_file(format_csv("Rome", "Oslo", "ROME."), ["a"]) == {"a": ["Rome", "Oslo", "ROME."]}
    assert "'ROME.' and 'Rome' count as two values of 'a'" in read_file.warnings[0]


@settings(max_examples=10)
@given(
    st.lists(st.integers(-(10**12), 10**12), min_size=1, max_size=8),
    st.sampled_from([("", "."), (",", "."), ("", ","), (".", ","), ("\u202f", ","), ("'", ".")]),
)
def test_amounts_round_trip_in_every_number_format(read_file, cents, marks):
    cells = [f"{amount / 100:,.2f}".translate(dict(zip(b",.", marks, strict=True))) for amount in cents]
    assert read_file(format_csv(*cells), ["a"])["a"] == [amount / 100 for amount in cents]
