"""After any sequence of changes, a run that reuses partitions has the sizes and the SSE of one that reuses none."""

import random

import pytest

from airflow_kmeans import Feature, Refresh, Registry
from tests.partitions.events import (
    COLUMNS,
    ENGINE,
    build_spec,
    create_events,
    fit_and_compare,
    get_partition_id,
    get_time,
    insert_events,
)

TABLE_COLUMNS = f"{COLUMNS}, shifted ALIAS y + 0.5"
TABLE_ENGINE = f"{ENGINE} SETTINGS enable_block_number_column = 1, enable_block_offset_column = 1"


class Machine:
    """
    Each `change_*` method changes the table or the spec. One that needs a run in between calls `run`.

    A method that leaves the table unfit for reuse restores it, so that the later changes are tested against reuse.
    """

    def __init__(self, open_shop, seed):
        self.open_shop = open_shop
        self.workspace = open_shop()
        self.execute = self.workspace.execute_statements
        self.random = random.Random(seed)
        self.end_day = 8
        self.reused_counts = []
        # The changes add up to nearly the default gain for a refit, and a run in doubt reuses nothing.
        refresh = Refresh(publish="always", min_improvement=0.1)
        self.spec = build_spec(self.workspace, ["x", "shifted"], refresh=refresh)
        self.create_table("data")

    def create_table(self, name):
        create_events(self.workspace, self.end_day, name, TABLE_COLUMNS, TABLE_ENGINE, seed=self.draw_seed())

    def draw_seed(self):
        return self.random.randrange(1, 10**6)

    def draw_day(self):
        return self.random.randrange(self.end_day - 6, self.end_day)

    def run(self, hours=0, workspace=None):
        model = fit_and_compare(workspace or self.workspace, self.spec, self.end_day + hours / 24)
        self.reused_counts.append(model.partition_reuse.reused_count)
        return model

    def insert(self, day, table="data", rows_per_day=300):
        insert_events(self.workspace, day, table=table, rows_per_day=rows_per_day, seed=self.draw_seed())

    def merge(self, day):
        self.execute(f"OPTIMIZE TABLE data PARTITION {get_partition_id(day)} FINAL")

    def change_new_day(self):
        self.insert(self.end_day)
        self.end_day += 1

    def change_window_edges(self):
        self.insert(self.end_day)
        self.run(hours=7)
        self.end_day += 1

    def change_late_rows_and_merge(self):
        day = self.draw_day()
        self.insert(day, rows_per_day=20)
        self.run()
        self.merge(day)

    def change_reload_with_as_many_rows(self):
        day = self.draw_day()
        partition_id = get_partition_id(day)
        (row_count,) = self.workspace.query_column(f"SELECT count() FROM data WHERE _partition_id = '{partition_id}'")
        self.execute(f"ALTER TABLE data DROP PARTITION {partition_id}")
        self.insert(day, rows_per_day=row_count)
        self.merge(day)

    def change_mutation(self):
        day = self.draw_day()
        self.execute(
            f"ALTER TABLE data UPDATE x = x + 0.1 IN PARTITION {get_partition_id(day)} WHERE id % 7 = 0 "
            "SETTINGS mutations_sync = 2"
        )
        self.merge(day)

    def change_lightweight_delete(self):
        day = self.draw_day()
        self.execute(f"DELETE FROM data WHERE _partition_id = '{get_partition_id(day)}' AND id % 9 = 0")
        self.run()
        self.merge(day)

    def change_patch_part(self):
        day = self.draw_day()
        condition = f"toYYYYMMDD(ts) = {get_partition_id(day)} AND id % 5 = 0"
        self.execute(f"UPDATE data SET y = y + 0.1 WHERE {condition} SETTINGS allow_experimental_lightweight_update=1")
        self.run()
        self.merge(day)

    def change_ttl(self):
        day = self.draw_day()
        condition = f"toYYYYMMDD(ts) = {get_partition_id(day)} AND id % 11 = 0"
        ttl = f"TTL ts + INTERVAL 1 DAY DELETE WHERE {condition}"
        self.execute("SYSTEM STOP TTL MERGES data")
        self.execute(f"ALTER TABLE data MODIFY {ttl} SETTINGS materialize_ttl_after_modify = 0")
        self.run()
        self.execute("SYSTEM START TTL MERGES data")
        self.merge(day)

    def change_replace_partition(self):
        day = self.draw_day()
        self.execute("CREATE OR REPLACE TABLE staging AS data")
        self.insert(day, "staging")
        self.execute(f"ALTER TABLE data REPLACE PARTITION {get_partition_id(day)} FROM staging")

    def change_replace_table(self):
        self.create_table("staging")
        self.execute("EXCHANGE TABLES data AND staging")

    def change_alias(self):
        self.execute(f"ALTER TABLE data MODIFY COLUMN shifted ALIAS y + {self.random.uniform(0.4, 0.6)}")

    def change_final_across_partitions(self):
        """A later day replaces rows of an earlier one, whose parts stay as they are."""
        self.execute("RENAME TABLE data TO plain")
        self.workspace.create_table(TABLE_COLUMNS, "", "data", f"Replacing{ENGINE}")
        self.execute("INSERT INTO data SELECT * FROM plain")
        self.run()
        newest = f"toDateTime('{get_time(self.end_day - 1):%F}', 'UTC')"
        self.execute(f"INSERT INTO data SELECT {newest}, id, x + 0.1, y FROM plain WHERE id % 13 = 0")
        assert self.run().partition_reuse.reused_count == 0
        self.execute("DROP TABLE data", "RENAME TABLE plain TO data")

    def change_row_policy(self):
        self.run(workspace=self.open_shop("tenant"))

    def change_nondeterministic_expression(self):
        spec = self.spec
        lookup = f"joinGet('{self.workspace.database}.offsets', 'value', toUInt8(1))"
        self.spec = spec.replace(features=["x", Feature(expression=f"y + {lookup}")])
        for value in (0.1, 0.2):
            self.workspace.create_table("key UInt8, value Float64", f"(1, {value})", "offsets", "Join(ANY, LEFT, key)")
            self.run()
        self.spec = spec

    def change_spec(self):
        where = f"id % {self.random.randrange(20, 40)} != 0"
        self.spec = self.spec.replace(**self.random.choice([{"where": where}, {"where": where, "scaling": "robust"}]))

    def change_rollback(self):
        self.insert(self.draw_day(), rows_per_day=20)
        self.run()
        for name in (self.spec.name, "reference"):
            Registry(self.workspace.client, self.workspace.database).roll_back(name)
        self.insert(self.draw_day(), rows_per_day=20)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_no_sequence_of_changes_leaves_a_run_stale(open_shop, reuse_small_tables, seed):
    machine = Machine(open_shop, seed)
    changes = [name for name in vars(Machine) if name.startswith("change_")]
    machine.random.shuffle(changes)
    model = machine.run()
    for name in changes:
        if not model.partition_reuse.reused_count:  # each change meets stored aggregates that it can outdate
            assert machine.run().partition_reuse.reused_count, f"Before {name}"
        getattr(machine, name)()
        model = machine.run()
    assert sum(map(bool, machine.reused_counts)) > len(changes)
