import getpass
from datetime import UTC, datetime

import pytest

from airflow_kmeans import KMeansError, Refresh, Registry
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.registry.publishing import roll_back
from airflow_kmeans.registry.store import Store


def test_each_change_is_recorded_once_and_survives_pruning(workspace):
    registry, started_at = Registry(workspace.client), datetime.now(UTC)
    features = workspace.create_points_table([0, 1, 10, 11])
    for policy in ("always", "always", "always", "never"):
        model = workspace.fit_model(features, k=2, refresh=Refresh(publish=policy))
    assert [version.version for version in registry.kept_back()] == [4]
    for _ in range(2):
        approved = registry.publish("model", 4, actor="Zoë", reason="it's\n'fine'")
    assert approved.kept_back == registry.load("model").kept_back == model.kept_back is not None
    assert registry.kept_back() == []
    tags = {"dag": "segments", "run": "manual_1", "task": "undo"}
    roll_back(Store(Connection(workspace.client, tags=tags)), "model", reason="wrong")
    assert registry.prune("model", keep=1) == [1]

    records, user = registry.history("model"), getpass.getuser()
    assert [(r.sequence, r.previous_version, r.version, r.action, r.actor) for r in records] == [
        (1, None, 1, "run", user),
        (2, 1, 2, "run", user),
        (3, 2, 3, "run", user),
        (4, 3, 4, "publish", "Zoë"),
        (5, 4, 3, "rollback", "DAG segments, task undo, run manual_1"),
    ]
    assert [(record.reason, record.tags) for record in records[3:]] == [("it's\n'fine'", {}), ("wrong", tags)]
    times = [started_at, *(record.published_at for record in records), datetime.now(UTC)]
    assert times == sorted(times)
    with pytest.raises(KMeansError, match="reason must be a string"):
        registry.publish("model", 4, reason=5)
    with pytest.raises(KMeansError, match="no model 'typo'"):
        registry.history("typo")
