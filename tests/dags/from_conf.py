"""DAGs that take their spec from the run's conf, as `{"spec": {...}}`."""

from datetime import timedelta

from airflow.providers.common.compat.sdk import DAG, AirflowFailException, AirflowSkipException, task

from airflow_kmeans import KMeansSpec, KMeansTaskGroup
from airflow_kmeans.compat import EmptyOperator


def build_spec(context):
    return KMeansSpec(**context["dag_run"].conf["spec"])


def fail_if_requested(context, result=None):
    """Fail the task that the conf names as `fail_after`, after it has executedspace."""
    if context["dag_run"].conf.get("fail_after") == context["ti"].task_id:
        raise AirflowFailException("Injected failure.")


default_args = {"retries": 2, "retry_delay": timedelta(seconds=1), "post_execute": fail_if_requested}

for dag_id, options in {
    "whole": {},
    "stepwise": {"steps_per_pass": 2},
    "two_passes": {"steps_per_pass": 1, "max_passes": 2},
}.items():
    with DAG(dag_id, schedule=None, default_args=default_args, render_template_as_native_obj=dag_id == "stepwise"):
        KMeansTaskGroup(group_id="kmeans", spec=build_spec, **options) >> EmptyOperator(task_id="downstream")

with DAG("skipped", schedule=None):

    @task
    def skip():
        raise AirflowSkipException

    skip() >> KMeansTaskGroup(spec=build_spec) >> EmptyOperator(task_id="downstream")

with DAG("skips_beside_the_group", schedule=None):

    @task.short_circuit
    def short_circuit():
        return False

    @task
    def get_empty_list():
        return []

    @task
    def process(item):
        pass

    short_circuit() >> EmptyOperator(task_id="direct") >> EmptyOperator(task_id="indirect", trigger_rule="all_done")
    on_failure = EmptyOperator(task_id="success") >> EmptyOperator(task_id="on_failure", trigger_rule="one_failed")
    join = EmptyOperator(task_id="join", trigger_rule="all_done")
    [on_failure, process.expand(item=get_empty_list())] >> join >> skip() >> KMeansTaskGroup(spec=build_spec)
