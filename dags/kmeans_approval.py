"""
### A person approves a rejected version

`kmeans_approval` publishes a sound version by itself. From Airflow 3.1, it asks about a rejected one under
**Required Actions**, and publishes it once someone approves. On every release, the form of `kmeans_publish` publishes a
version by its number, and that of `kmeans_roll_back` returns to the version before.

`kmeans_announce` tells the consumers of any model about changes that were made from Python or the command.
"""

import pendulum
from airflow.providers.common.compat.sdk import DAG, Param, task

from airflow_kmeans import (
    KMeansAnnounceOperator,
    KMeansPublishVersionOperator,
    KMeansRollBackOperator,
    KMeansSpec,
    KMeansTaskGroup,
    Refresh,
)
from airflow_kmeans.compat import RELEASE

HAS_APPROVALS = RELEASE >= (3, 1)

spec = KMeansSpec(
    name="reviewed_routes",
    source="demo.flights",
    features=["distance", "air_time"],
    k=3,
    id_column="id",
    # Without a request for approval, a failed run is what calls for a person.
    refresh=Refresh(min_cluster_share=0.2, on_rejection="warn" if HAS_APPROVALS else "fail"),
)

with DAG("kmeans_approval", schedule=None, doc_md=__doc__):
    kmeans = KMeansTaskGroup(spec=spec)

    if HAS_APPROVALS:
        from airflow.providers.standard.operators.hitl import ApprovalOperator

        @task.short_circuit
        def select_rejected(model):
            """Pass a rejected version on. Otherwise skip the approval."""
            return model["is_rejected"] and model

        approve = ApprovalOperator(
            task_id="approve",
            subject="Publish version {{ ti.xcom_pull('select_rejected').version }} anyway?",
            body="{{ ti.xcom_pull('select_rejected').kept_back }}",
            params={"reason": Param("Reviewed the report.", type="string")},
        )
        publish = KMeansPublishVersionOperator(
            task_id="publish_approved",
            name=spec.name,
            version="{{ ti.xcom_pull('select_rejected').version }}",
            user="{{ ti.xcom_pull('approve').responded_by_user.name }}",
            reason="{{ ti.xcom_pull('approve').params_input.get('reason', '') }}",
        )
        select_rejected(kmeans.model) >> approve >> publish

form = {"name": Param(spec.name, type="string"), "reason": Param("Reviewed the report.", type="string")}
form_values = {"name": "{{ params.name }}", "reason": "{{ params.reason }}"}

with DAG("kmeans_publish", schedule=None, doc_md=__doc__, params={"version": Param(1, type="integer"), **form}):
    KMeansPublishVersionOperator(task_id="publish", version="{{ params.version }}", **form_values)

with DAG("kmeans_roll_back", schedule=None, doc_md=__doc__, params=form):
    KMeansRollBackOperator(task_id="roll_back", **form_values)

with DAG(
    "kmeans_announce", schedule="*/5 * * * *", start_date=pendulum.datetime(2013, 1, 1), catchup=False, doc_md=__doc__
):
    KMeansAnnounceOperator(task_id="announce")
