"""A small fit sends few statements, since their round trips are most of its duration."""

import math

import pytest

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.pipeline.batch import FitBatch
from airflow_kmeans.pipeline.fit import generate_run_group, run_pipeline
from airflow_kmeans.pipeline.prepare import prepare
from airflow_kmeans.pipeline.state import FitRequest
from airflow_kmeans.registry.store import Store
from tests.registry.faults import record_statements
from tests.support.tables import generate_blobs

POINTS = generate_blobs(300, [(0, 0), (20, 0), (0, 20)])[0]


@pytest.mark.parametrize("fixture_name", ["workspace", "sharded"], ids=["embedded", "server"])
def test_a_first_fit_and_a_refit_send_at_most_20_statements(request, fixture_name):
    workspace = request.getfixturevalue(fixture_name)
    spec = workspace.build_spec(workspace.create_points_table(POINTS))
    workspace.fit_model(spec.features, name="creates the store", k=2)
    for version in (1, 2):
        with record_statements() as statements:
            # As `fit`, except that a slow machine does not flush the buffered rows early.
            store = Store(Connection(workspace.client), spec.database, flush_interval_seconds=math.inf)
            model = run_pipeline(store, [FitRequest(store, spec, None, generate_run_group())]).get_only()
        assert (model.version, model.published) == (version, True)
        assert 10 < len(statements) <= 20, [statement[:60] for statement in statements]


def test_the_fits_of_a_batch_share_one_read_of_their_published_models(workspace):
    features = workspace.create_points_table(POINTS)
    models = [workspace.fit_model(features, name=f"model {k}", k=k) for k in (2, 3)]
    store = Store(Connection(workspace.client))
    requests = [FitRequest(store, model.spec, None, generate_run_group()) for model in models]
    with record_statements() as statements:
        batch = prepare(FitBatch.from_list(requests))
    published = [training.fit.published for training in batch.fits.values()]
    assert [model.model_dump_json() for model in published] == [model.model_dump_json() for model in models]
    assert sum("kmeans_clusters" in statement for statement in statements) == 1
