"""Helpers that run a fit one stage at a time."""

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.pipeline.batch import FitBatch, run_stage
from airflow_kmeans.pipeline.fit import generate_run_group, retry_if_overtaken
from airflow_kmeans.pipeline.identify import identify
from airflow_kmeans.pipeline.initialize import initialize
from airflow_kmeans.pipeline.iterate import iterate
from airflow_kmeans.pipeline.label import label
from airflow_kmeans.pipeline.prepare import prepare
from airflow_kmeans.pipeline.publish import publish
from airflow_kmeans.pipeline.score import score
from airflow_kmeans.pipeline.select import select
from airflow_kmeans.pipeline.state import FitRequest
from airflow_kmeans.registry.store import Store


def prepare_fit(client, spec):
    """Return the `Training` state of a new run, which is recorded as running."""
    store = Store(Connection(client), spec.database)
    return run_stage(prepare, FitRequest(store, spec, None, generate_run_group()))


def store_version(training):
    """Train a prepared run, and return its `StoredFit`, which is neither labeled nor published."""
    return identify(select(score(iterate(initialize(FitBatch.from_list([training])))))).get_only()


def label_version(stored):
    """Write the labels of the `StoredFit`, and return it."""
    return run_stage(label, stored)


def publish_version(stored, stage=publish):
    """Run `stage`, which is `publish` or `decide`, and return the resulting model."""
    return retry_if_overtaken(stage, FitBatch.from_list([stored])).get_only().model
