"""The arguments of the task groups and the form, at DAG parse time."""

import pytest
from airflow.providers.common.compat.sdk import DAG

from airflow_kmeans import KMeansError, KMeansSpec, KMeansTaskGroup
from airflow_kmeans.compat import EmptyOperator
from airflow_kmeans.form import form_params, spec_from_params
from airflow_kmeans.spec import Query

SPEC = KMeansSpec(name="model", source="data", features=["x"])


def test_default_args_cannot_turn_a_failure_into_a_skip_or_disable_xcom():
    with DAG("overridden", schedule=None, default_args={"soft_fail": True, "do_xcom_push": False, "retries": 7}) as dag:
        KMeansTaskGroup(spec=SPEC)
    assert not dag.get_task("kmeans.clean_up").soft_fail
    assert {(task.do_xcom_push, task.retries) for task in dag.tasks if not hasattr(task, "partial_kwargs")} == {
        (True, 7)
    }


@pytest.mark.parametrize("prefixed", [True, False])
def test_tasks_name_each_other_by_their_full_ids_and_what_follows_waits_for_no_teardown(prefixed):
    with DAG("ids", schedule=None, tags=["mine"]) as dag:
        after = KMeansTaskGroup(spec=SPEC, prefix_group_id=prefixed) >> EmptyOperator(task_id="after")
    referenced_ids = {
        value
        for task in dag.tasks
        if not hasattr(task, "partial_kwargs")
        for key, value in vars(task).items()
        if key.endswith("_task_id")
    }
    assert len(referenced_ids) >= 4
    assert referenced_ids <= set(dag.task_ids)
    assert after.upstream_task_ids == {"kmeans.done" if prefixed else "done"}
    assert sorted(dag.tags) == ["kmeans", "mine"]


@pytest.mark.parametrize("argument", ["max_active_ks", "steps_per_pass", "max_passes"])
def test_a_count_of_zero_is_rejected_before_any_run(argument):
    with DAG("zero", schedule=None), pytest.raises(KMeansError, match=f"{argument} must be 1 or more"):
        KMeansTaskGroup(spec=SPEC, **{argument: 0})


def submit_form(**values):
    return spec_from_params({"params": {name: param.resolve() for name, param in form_params(**values).items()}})


def test_the_form_needs_a_table_its_features_and_k_and_has_the_other_fields_in_sections():
    params = form_params()
    assert [name for name, param in params.items() if "section" not in param.schema] == [
        "source",
        "features",
        "k_min",
        "k_max",
    ]
    assert all(isinstance(choice, str) for param in params.values() for choice in param.schema.get("enum", ()))
    expected = KMeansSpec(name="trips", source="taxi.trips", features=["x"], k=[2, 3])
    assert submit_form(source="taxi.trips", features=["x"], k_max=3).model_dump() == expected.model_dump()


def test_a_query_in_the_form_replaces_the_table_and_needs_a_name():
    values = {"source": "trips", "features": ["x"], "query": "SELECT 1 AS x"}
    assert submit_form(**values, name="mine").source == Query(sql="SELECT 1 AS x")
    with pytest.raises(KMeansError, match="needs a model name"):
        submit_form(**values)
