import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from airflow_kmeans import KMeansError
from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection

special_texts = st.text(st.sampled_from("a`'\"\\%s{}:;-/*#\n\t\0 .цена$?"), min_size=1, max_size=12)


@given(special_texts)
@example("{x:UInt8}")
@example("' FORMAT CSV --")
def test_any_text_comes_back_as_it_was(client, value):
    assert Connection(client).query_row(f"SELECT {sql.quote_string(value)} AS value") == {"value": value}


@given(special_texts.filter(lambda name: "\0" not in name))
def test_any_name_is_one_identifier(client, name):
    assert Connection(client).query_row(
        f"SELECT {sql.quote_identifier(name)} + 1 AS n FROM (SELECT 1 AS {sql.quote_identifier(name)})"
    ) == {"n": 2}


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=8), st.sampled_from([0, 10**6]))
@example([5e-324, 0.1, 1.7976931348623157e308, 1e22, 1e23], 0)
def test_numbers_keep_every_bit_whether_written_out_or_packed(client, values, among):
    assert (
        Connection(client).query_row(f"SELECT {sql.format_floats(np.array(values), among=among)} AS v")["v"] == values
    )


def test_a_sum_of_thousands_of_terms_is_within_the_limit_on_depth(client):
    assert Connection(client).query_row(f"SELECT {sql.build_sum(list(map(str, range(4096))))} AS n")["n"] == sum(
        range(4096)
    )


def test_a_users_trailing_comment_swallows_nothing(client):
    assert Connection(client).query_row(f"SELECT {sql.parenthesize('1 + 1 -- two')} * 3 AS n") == {"n": 6}


def test_clauses_take_the_keys_of_columns_and_other_expressions(client):
    columns, db = {"rest": "number % 3", "rows": "count()"}, Connection(client)
    order = [sql.order_descending("rows"), "-max(number)"]
    query = sql.build_select(columns, "numbers(8)", group_by=["rest"], having="count() > 2", order_by=order, limit=1)
    assert db.query_rows(query) == [{"rest": 1, "rows": 3}]
    assert db.query_rows(sql.build_select({"zero": "0"}, "numbers(8)", distinct=True)) == [{"zero": 0}]


@pytest.mark.parametrize(
    ("source", "parts"), [("t", (None, "t")), ("d.t", ("d", "t")), ("`a.b`.`c``d`", ("a.b", "c`d"))]
)
def test_a_source_splits_into_database_and_table(source, parts):
    assert sql.split_table(source) == parts


@pytest.mark.parametrize("source", ["a.b.c", "a.", "`a"])
def test_a_source_that_is_no_tables_name_is_refused(source):
    with pytest.raises(KMeansError, match="is not a table's name"):
        sql.split_table(source)
