"""A prediction reads the model's own source as the fit did, with the dates of the new run."""

from datetime import UTC, datetime

import pytest
from jinja2 import Template

from airflow_kmeans import KMeansError, Query, Window, fit, fit_groups, predict
from tests.model.builders import build_model_for_spec
from tests.predictions.test_replacement import create_source, read_ids
from tests.support.dag_runs import get_task_states

SECOND_DAY = {"window": Window(column="day", lookback="1 day"), "until": datetime(2024, 1, 3, tzinfo=UTC)}


def render_first_day(workspace, **settings):
    spec = create_source(workspace).replace(**settings)
    return spec.render_templates(lambda text: Template(text).render(ds="2024-01-01", params={"region": "north"}))


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("day = '{{ ds }}'", [4, 5, 6, 7]),
        ("(day BETWEEN '2020-01-01' AND '{{ ds }}' and region = '{{ params.region }}') -- daily", [4, 6]),
    ],
)
def test_a_filter_or_window_on_the_date_column_overrides_the_date_of_the_fit(workspace, where, expected):
    model = build_model_for_spec(workspace, render_first_day(workspace, where=where))
    predict(workspace.client, model, into="out", where="day = '2024-01-02'")
    assert read_ids(workspace) == expected
    assert predict(workspace.client, model, **SECOND_DAY).rows == len(expected)


def test_a_group_model_keeps_its_group_condition(workspace):
    models = fit_groups(workspace.client, render_first_day(workspace, where="day = '{{ ds }}'"), by="region")
    predict(workspace.client, models["south"], into="out", **SECOND_DAY)
    assert read_ids(workspace) == [5, 7]


@pytest.mark.parametrize(
    "settings",
    [
        {"source": Query(sql="SELECT * FROM data WHERE day = '{{ ds }}'")},
        {"where": "(day, region) = ('{{ ds }}', 'north')"},
    ],
)
def test_a_date_that_cannot_be_overridden_is_named(workspace, settings):
    model = build_model_for_spec(workspace, render_first_day(workspace, **settings))
    with pytest.raises(KMeansError, match=r"\{\{ ds \}\}.*source and where"):
        predict(workspace.client, model, **SECOND_DAY)


def test_the_operator_renders_the_query_and_the_filter_for_the_day_of_its_run(workspace, load_dag):
    condition = "day = '{{ ds }}' AND region = '{{ params.region }}'"
    query = Query(sql=f"SELECT * FROM data WHERE {condition}")
    fit(workspace.client, render_first_day(workspace, source=query, where=condition))
    run = load_dag("predict_only").test(
        logical_date=datetime(2024, 1, 2, tzinfo=UTC), run_conf={"database": workspace.database}
    )
    assert get_task_states(run) == {"predict": "success"}
    assert read_ids(workspace) == [4, 6]


@pytest.mark.parametrize("fixture_name", ["workspace", "sharded"])
def test_unqualified_tables_resolve_in_the_database_of_the_fit(request, fixture_name):
    workspace = request.getfixturevalue(fixture_name)
    spec = create_source(workspace)
    models = [
        fit(workspace.client, spec.replace(name="query", source=Query(sql="SELECT * FROM data"))),
        build_model_for_spec(workspace, spec.replace(name="filter", where="id IN (SELECT id FROM data)")),
    ]
    other_database = f"{workspace.database}_other"
    workspace.execute_statements(f"CREATE DATABASE {other_database}")
    workspace.client.database = other_database
    try:
        workspace.create_table("id UInt64, x Float64", "(1, 0)")
        assert [predict(workspace.client, model).rows for model in models] == [8, 8]
        assert workspace.query_column("SELECT currentDatabase()") == [other_database]
    finally:
        workspace.client.database = workspace.database
        workspace.execute_statements(f"DROP DATABASE {other_database}")


def test_a_name_loads_the_published_version(workspace):
    fit(workspace.client, create_source(workspace))
    assert predict(workspace.client, "model").rows == 8
    with pytest.raises(KMeansError, match="no model 'model'"):
        predict(workspace.client, "model", database="default")


def test_a_typed_json_path_is_a_column_and_an_untyped_one_names_the_cast(workspace):
    workspace.create_table("id UInt8, j JSON(b Float64)", """(0, '{"a": 1, "b": 9}'), (1, '{"a": 7, "b": 2}')""")
    model = workspace.fit_model(["j.b"], k=2, id_column="id")
    assert model.centroids.ravel().tolist() == pytest.approx([2, 9])
    assert workspace.query_column(
        f"SELECT kmeans_cluster FROM {predict(workspace.client, model).table} ORDER BY id"
    ) == [1, 0]
    assert workspace.query_column("SELECT kmeans_cluster FROM kmeans_current_rows_model ORDER BY id") == [1, 0]
    with pytest.raises(KMeansError, match="no declared type") as raised:
        workspace.fit_model(["j.a"], k=2)
    expression = str(raised.value).split('"')[1]
    assert workspace.fit_model(
        [{"expression": expression}], name="cast", k=2
    ).centroids.ravel().tolist() == pytest.approx([1, 7])
