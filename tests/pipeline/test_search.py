"""A search on a table that is larger than its sample scans all rows only for the Ks that can win."""

import numpy as np
import pytest

from airflow_kmeans.pipeline.batch import FitBatch
from airflow_kmeans.pipeline.initialize import initialize, rule_out_ks
from airflow_kmeans.pipeline.iterate import iterate
from airflow_kmeans.pipeline.score import score
from airflow_kmeans.pipeline.select import select
from tests.registry.runs import prepare_fit
from tests.support import reference
from tests.support.tables import generate_blobs

POINTS, _ = generate_blobs(300_000, [[0, 0], [7, 0], [0, 7], [7, 7]])


@pytest.fixture
def spec(workspace):
    return workspace.build_spec(workspace.create_points_table(POINTS), k=[2, 4, 5], scaling="none", n_init=1)


def select_model(training):
    return select(score(iterate(FitBatch.from_list([training])))).get_only().model


def assert_is_exact(model):
    assert model.k == 4
    assert model.sse == pytest.approx(reference.compute_sse(POINTS, model.centroids), rel=1e-9)
    assert model.sizes == np.bincount(reference.find_nearest(POINTS, model.centroids)).tolist()


def test_losing_ks_are_estimated_and_the_winner_is_exact_even_if_it_was_ruled_out(workspace, spec):
    prepared = FitBatch.from_list([prepare_fit(workspace.client, spec)])
    model = select_model(initialize(prepared).get_only())
    assert [candidate.k for candidate in model.candidates if not candidate.estimated] == [4]
    assert_is_exact(model)

    rescued = select_model(rule_out_ks(initialize(prepared, ks=spec.k).get_only(), possible_ks={2}))
    assert [candidate.k for candidate in rescued.candidates if not candidate.estimated] == [2, 4]
    assert_is_exact(rescued)
    assert model.candidates[0].sse == pytest.approx(rescued.candidates[0].sse, rel=0.1)
    assert rescued.sse == pytest.approx(model.sse, rel=1e-3)


def test_moved_threshold_takes_every_k_to_all_rows(workspace, spec):
    model = workspace.fit_model(spec.features, k=[3, 4], moved_threshold=0.01, n_init=1)
    assert [(candidate.estimated, candidate.iterations > 1) for candidate in model.candidates] == [(False, True)] * 2
