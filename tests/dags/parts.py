"""The operators on their own, and chained in ways that the task group does not. The run's conf gives their input."""

from datetime import timedelta

from airflow.providers.common.compat.sdk import DAG, task_group

from airflow_kmeans import (
    KMeansAnnounceOperator,
    KMeansFreshRowsSensor,
    KMeansGroupMeansOperator,
    KMeansPredictOperator,
    KMeansPruneOperator,
    KMeansRollBackOperator,
    KMeansSpec,
    model_asset,
)
from airflow_kmeans.compat import HAS_LOOP
from airflow_kmeans.form import form_params, spec_from_params
from airflow_kmeans.operators.events import ANY_MODEL
from airflow_kmeans.operators.lloyd import (
    KMeansCollectOperator,
    KMeansConvergenceOperator,
    KMeansInitOperator,
    KMeansIterateOperator,
    KMeansSSEOperator,
)
from airflow_kmeans.operators.model import KMeansChooseOperator, KMeansPublishOperator
from airflow_kmeans.operators.prepare import KMeansPrepareOperator
from airflow_kmeans.sensors.branch import ALL_POSITIONS, KMeansBranchSensor
from airflow_kmeans.spec import Query


def build_spec(context):
    return KMeansSpec(**context["dag_run"].conf["spec"])


def add_start_tasks(spec=build_spec):
    prepare = KMeansPrepareOperator(task_id="prepare", spec=spec)
    return KMeansInitOperator.partial(task_id="init").expand(position=prepare.output).output


def add_selection_tasks(positions):
    sse = KMeansSSEOperator.partial(task_id="sse").expand(position=positions)
    return KMeansChooseOperator(task_id="choose", positions=sse.output).output


with DAG("no_loop", schedule=None, params=form_params(features=["x"])):
    iterate = KMeansIterateOperator.partial(task_id="iterate").expand(position=add_start_tasks(spec_from_params))
    KMeansPublishOperator(task_id="publish", model=add_selection_tasks(iterate.output))


def crash_if_requested(context, result=None):
    """Fail the first try after its write if the conf has `crash`, and every try if that is "always"."""
    crash = context["dag_run"].conf.get("crash")
    if crash == "always" or (crash and context["ti"].try_number == 1):
        raise RuntimeError("Injected failure.")


crash_args = {"post_execute": crash_if_requested, "retries": 1, "retry_delay": timedelta(0)}

with DAG("roll_back", schedule=None, default_args=crash_args):
    KMeansRollBackOperator(
        task_id="roll_back", name="{{ dag_run.conf.name }}", model_database="{{ dag_run.conf.database }}"
    )

with DAG("announce", schedule=None):
    KMeansAnnounceOperator(task_id="announce", model_database="{{ dag_run.conf.database }}")

for name, outlet in {"by_asset": model_asset("by_asset"), "by_alias": ANY_MODEL}.items():
    with DAG(name, schedule=None, default_args=crash_args, render_template_as_native_obj=True):
        KMeansPublishOperator(task_id="publish", model="{{ dag_run.conf }}", outlets=[outlet])

with DAG("sensor", schedule=None):
    KMeansFreshRowsSensor(task_id="fresh", spec=build_spec, min_rows=3, timeout=0)

with DAG("templated_sensor", schedule=None, user_defined_macros={"limit": 2}, render_template_as_native_obj=True):
    source = Query(sql="SELECT * FROM {{ dag_run.conf.database }}.data")
    templated = KMeansSpec(name="templated", source=source, features=["x"], where="x < {{ limit }}")
    KMeansFreshRowsSensor(task_id="fresh", spec=templated, timeout=0)

with DAG("means", schedule=None):
    KMeansGroupMeansOperator(
        task_id="means",
        name="customers",
        source="{{ dag_run.conf.database }}.data",
        model_database="{{ dag_run.conf.database }}",
        group_by="customer",
        features=["x"],
    )

with DAG("native", schedule=None, render_template_as_native_obj=True):
    database = "{{ dag_run.conf.database }}"
    KMeansPruneOperator(task_id="prune", name="2024", keep=1, model_database=database)
    KMeansPredictOperator(
        task_id="predict",
        name="{{ dag_run.conf.name }}",
        version="{{ none }}",
        source=Query(sql=f"SELECT * FROM {database}.data"),
        where="1",
        into=f"{database}.predicted",
        model_database=database,
    )

if HAS_LOOP:
    with DAG("one_pass_too_many"):
        positions = add_start_tasks()

        @task_group(group_id="lloyd")
        def add_pass():
            sensor = KMeansBranchSensor(task_id="still_moving", positions=positions, check_task_id="lloyd.check")
            KMeansConvergenceOperator(
                task_id="check",
                positions=sensor.output[ALL_POSITIONS],
                advanced=KMeansIterateOperator.partial(task_id="iterate").expand(position=sensor.output).output,
                trigger_rule="none_failed_min_one_success",
            )

        check = add_pass.loop(max_iterations=2).get_child_by_label("check")
        add_selection_tasks(KMeansCollectOperator(task_id="collect", passes=check.output).output)

with DAG("invalid_templates", schedule=None, default_args={"retries": 1, "retry_delay": timedelta(seconds=1)}):
    invalid_filter = "day = '{{ logical_date - 7 }}'"
    invalid_spec = KMeansSpec(name="invalid", source="data", features=["x"], where=invalid_filter)
    KMeansPrepareOperator(task_id="from_spec", spec=invalid_spec)
    KMeansPrepareOperator(task_id="from_function", spec=lambda context: invalid_spec)
    KMeansPredictOperator(task_id="from_field", name="invalid", where=invalid_filter)
