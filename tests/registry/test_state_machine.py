"""Fits, publishes, rollbacks, prunes, names, predictions and schema changes in random order, beside a plain model."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from airflow_kmeans import KMeansError, Refresh, Registry, predict

CHANGES = [
    "MODIFY COLUMN id UInt64",
    "MODIFY COLUMN size UInt32",
    "DROP COLUMN IF EXISTS note",
    "ADD COLUMN IF NOT EXISTS added String",
]
# Two clusters cannot both have 60% of the rows, so the last of these is always rejected.
PUBLISHING = Refresh(publish="always")
REFRESHES = [PUBLISHING, PUBLISHING, Refresh(publish="never"), Refresh(min_cluster_share=0.6)]


class Machine(RuleBasedStateMachine):
    """A row is in cluster 1 if its x is large. `labels` holds those of each stored version."""

    def __init__(self, workspace):
        super().__init__()
        self.workspace, self.registry = workspace, Registry(workspace.client)
        workspace.execute_statements(f"DROP DATABASE {workspace.database}", f"CREATE DATABASE {workspace.database}")
        workspace.create_table("id UInt8, x Float64, size UInt8, note String", "")
        self.labels, self.kept_back, self.names, self.changes = {}, set(), {}, set()
        self.stack, self.history, self.versions = [], [], 0

    def load(self, count, shift):
        first = 2**40 if CHANGES[0] in self.changes else 0
        self.size = 1000 if CHANGES[1] in self.changes else 7
        self.rows = {first + shift + index: (index + shift // 2) % 2 for index in range(count)}
        offset = 10 + self.versions / 1000  # the rows of a version that was rolled back would be kept back
        values = (f"({id_}, {offset + 10 * cluster + id_ % 7 / 7}, {self.size})" for id_, cluster in self.rows.items())
        self.workspace.execute_statements("TRUNCATE data", f"INSERT INTO data (id, x, size) VALUES {', '.join(values)}")

    def point_to(self, version):
        self.stack = [*(other for other in self.stack if other != version), version]
        self.history += [version] * (self.history[-1:] != [version])

    @initialize()
    def first_fit(self):
        self.fit(count=60, shift=0, refresh=PUBLISHING)

    @rule(count=st.sampled_from([60, 50, 6]), shift=st.integers(0, 5), refresh=st.sampled_from(REFRESHES))
    def fit(self, count, shift, refresh):
        self.load(count, shift)
        model = self.workspace.fit_model(["x"], k=2, id_column="id", refresh=refresh)
        self.versions += 1
        self.labels[self.versions] = self.rows
        assert (model.version, model.cluster_ids, model.names) == (self.versions, [0, 1], self.names)
        if refresh != PUBLISHING:
            self.kept_back.add(self.versions)
        else:
            self.point_to(self.versions)

    @rule(back=st.integers(0, 3))
    def publish(self, back):
        version = max(1, self.versions - back)
        if version in self.labels:
            self.registry.publish("model", version)
            self.point_to(version)
        else:
            with pytest.raises(KMeansError, match=f"no version {version}"):
                self.registry.publish("model", version)

    @rule()
    def roll_back(self):
        if earlier := [version for version in self.stack[:-1] if version in self.labels]:
            self.registry.roll_back("model")
            self.stack = earlier
            self.point_to(earlier[-1])
        else:
            with pytest.raises(KMeansError, match="was published before"):
                self.registry.roll_back("model")

    @rule(keep=st.integers(1, 2))
    def prune(self, keep):
        protected = {*self.history[-2:], *[version for version in self.stack if version in self.labels][-2:]}
        pruned = [version for version in sorted(self.labels)[:-keep] if version not in protected]
        assert self.registry.prune("model", keep) == pruned
        self.labels = {version: labels for version, labels in self.labels.items() if version not in pruned}

    @rule(cluster=st.integers(0, 1), name=st.sampled_from(["gold", "it's {x}", ""]))
    def name(self, cluster, name):
        self.registry.name_clusters("model", {cluster: name})
        self.names = {id_: text for id_, text in (self.names | {cluster: name}).items() if text}

    @rule()
    def predict(self):
        written = predict(self.workspace.client, self.registry.load("model"))
        assert self.workspace.query_rows(f"SELECT id, kmeans_cluster FROM {written.table} ORDER BY id") == [
            *self.rows.items()
        ]

    @rule(change=st.sampled_from(CHANGES))
    def change_the_source(self, change):
        self.workspace.execute_statements(f"ALTER TABLE data {change}")
        self.changes.add(change)
        self.load(40, 1)

    @invariant()
    def listings_and_views_agree_with_the_model(self):
        version = self.stack[-1]
        query_rows = self.workspace.query_rows
        listed = [(row.version, row.published, bool(row.kept_back)) for row in self.registry.versions("model")]
        assert listed == [(number, number == version, number in self.kept_back) for number in self.labels]

        now, before = self.labels[version], self.labels[self.history[-2]] if self.history[1:] else {}
        assert query_rows("SELECT version, id, cluster, cluster_name FROM kmeans_current_labels_model ORDER BY id") == [
            (version, id_, cluster, self.names.get(cluster, "")) for id_, cluster in now.items()
        ]
        assert query_rows("SELECT * FROM kmeans_current_moves_model ORDER BY id") == [
            (id_, before.get(id_), now.get(id_)) for id_ in sorted(before | now)
        ]
        columns = "kmeans_version, id, size, kmeans_cluster, kmeans_cluster_name"
        assert query_rows(f"SELECT {columns} FROM kmeans_current_rows_model ORDER BY id") == [
            (version, id_, self.size, cluster, self.names.get(cluster, "")) for id_, cluster in self.rows.items()
        ]

    def teardown(self):
        stored = self.workspace.query_column("SELECT DISTINCT version FROM kmeans_labels_model ORDER BY 1")
        assert stored == list(self.labels)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("examples", "steps"), [(3, 15), pytest.param(15, 30, marks=pytest.mark.slow)])
def test_the_registry_behaves_as_its_plain_model(workspace, examples, steps):
    run_state_machine_as_test(
        lambda: Machine(workspace), settings=settings(max_examples=examples, stateful_step_count=steps)
    )
