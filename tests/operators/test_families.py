"""`KMeansPerGroupTaskGroup` under `dag.test()`, on embedded ClickHouse."""

import pytest

from airflow_kmeans import Registry, fit_groups
from airflow_kmeans.errors import UnavailableError
from airflow_kmeans.operators import family_events, groups
from airflow_kmeans.pipeline import group_chunks
from airflow_kmeans.plugin.page import render_response
from tests.support.dag_runs import get_task_states, list_events, read_xcom


def run_family_dag(dag, spec):
    return dag.test(run_conf=spec.model_dump(mode="json"))


def test_a_retry_repeats_only_its_chunk_and_each_change_gets_one_event(workspace, load_dag, monkeypatch):
    workspace.create_table(
        "region String, year UInt8, x Float64",
        "('a', 1, 0), ('a', 1, 9), ('a', 2, 0), ('a', 2, 1), ('a', 2, 9), ('b', 1, 5), ('{{ ds }}', 1, 1), "
        "('{{ ds }}', 1, 2)",
    )
    fitted_chunks = []
    fit_chunk = group_chunks.fit_chunk

    def fail_second_chunk_once(store, spec, chunk, *arguments, **options):
        fitted_chunks.append(chunk.index)
        statuses = fit_chunk(store, spec, chunk, *arguments, **options)
        if chunk.index == 1 and fitted_chunks.count(1) == 1:
            raise UnavailableError("Injected failure.")
        return statuses

    monkeypatch.setattr(group_chunks, "PAGE_SIZE", 2)
    monkeypatch.setattr(group_chunks, "fit_chunk", fail_second_chunk_once)
    run = run_family_dag(load_dag("per_region_and_year"), workspace.build_spec(["x"], k=2, name="chunks"))

    assert (run.state, sorted(fitted_chunks)) == ("success", [0, 1, 1])
    tries = {task.rendered_map_index: task.try_number for task in run.get_task_instances() if task.map_index >= 0}
    assert tries == {"region=a,year=1 and 1 more": 1, "region=b,year=1 and 1 more": 2}
    values = [["a", "1"], ["a", "2"], ["b", "1"], ["{{ ds }}", "1"]]
    names = [f"chunks:region={region},year={year}" for region, year in values]
    assert sorted(list_events(run)) == [("kmeans/chunks", None), *((f"kmeans/{name}", 1) for name in names)]
    assert workspace.query_column("SELECT version FROM kmeans_models FINAL") == [1] * 4
    outcomes = read_xcom(run, "kmeans.done")
    assert [(outcome["value"], outcome["published"]) for outcome in outcomes] == [(value, True) for value in values]
    counts = read_xcom(run, "kmeans.done", "state_counts")
    assert counts == {"published": 3, "too_small": 1, "kept_back": 0, "failed": 0, "retired": 0}
    assert workspace.query_column("SELECT name FROM kmeans_reports") == [names[1]]
    assert (read_xcom(run, "predict")["rows"], read_xcom(run, "predict")["skipped_rows"]) == (8, 0)
    assert not workspace.list_scratch_tables()


def test_a_broken_group_fails_the_run_after_the_others_are_published_and_the_vanished_retired(workspace, load_dag):
    workspace.create_table("region String, x Float64", "('n', 1), ('n', 2), ('s', 1), ('s', 2), ('gone', 3)")
    spec = workspace.build_spec(["x"], k=1, name="broken")
    workspace.fit_model(["x"], k=1, name="unrelated")
    fit_groups(workspace.client, spec, by="region")
    workspace.execute_statements("TRUNCATE TABLE data")
    workspace.execute_statements("INSERT INTO data VALUES ('n', 1), ('n', 2), ('s', nan), ('s', nan)")

    run = run_family_dag(load_dag("per_group"), spec)

    states = get_task_states(run)
    assert (run.state, states["region=n and 1 more"], states["kmeans.done"]) == ("failed", "success", "failed")
    assert states["downstream"] == "upstream_failed"
    assert "region=s: " in read_xcom(run, "kmeans.done", "cause")
    statuses = {status.key: status for status in Registry(workspace.client).groups("broken")}
    assert {key: (status.state, status.published_version) for key, status in statuses.items()} == {
        "n": ("published", 2),
        "s": ("failed", 1),
        "gone": ("retired", None),
    }
    assert sorted(list_events(run)) == [
        ("kmeans/broken", None),
        ("kmeans/broken:region=n", 2),
    ]

    def render_page(**options):
        return render_response("per_group", run.run_id, 0, **options)

    cause = statuses["s"].reason[:25]
    assert (cause in render_page()[0], cause in render_page(may_read_logs=False)[0]) == (True, False)
    assert [render_page(group=name)[1] for name in ("broken:region=s", "unrelated")] == [200, 404]


@pytest.mark.slow
def test_a_large_family_has_one_event_and_no_xcom_entry_for_each_group(workspace, load_dag, monkeypatch):
    for module in (family_events, groups):
        monkeypatch.setattr(module, "MAX_ITEMIZED_GROUPS", 1)
    workspace.create_table("region String, x Float64", "('n', 1), ('s', 2)")
    run = run_family_dag(load_dag("per_group"), workspace.build_spec(["x"], k=1, name="large"))
    assert (run.state, list_events(run)) == ("success", [("kmeans/large", None)])
    assert read_xcom(run, "kmeans.fit")["models"] == []
    assert read_xcom(run, "kmeans.done", "state_counts")["published"] == 2
