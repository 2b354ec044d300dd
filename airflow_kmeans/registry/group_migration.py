"""Moves the groups that formats 1 and 2 stored as unrelated models into their family."""

import logging
from collections.abc import Collection
from dataclasses import replace

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.registry import group_labels
from airflow_kmeans.registry.families import Family, GroupStatus, build_pending_status, save_group_statuses
from airflow_kmeans.registry.labels import LABELS_TABLE_PREFIX, get_label_types, get_labels_table
from airflow_kmeans.registry.name_state import load_state_for_update
from airflow_kmeans.registry.publishing import renew_views
from airflow_kmeans.registry.schema import GROUPS, MODELS
from airflow_kmeans.registry.store import FAMILY_SEPARATOR, Store
from airflow_kmeans.registry.versions import find_published
from airflow_kmeans.scans.groups import Group

log = logging.getLogger(__name__)


def find_unrecorded_groups(store: Store, family: Family) -> list[GroupStatus]:
    """Return the groups that have a model but no record, as far as a model's name and filter reveal its value."""
    if len(family.by) > 1:  # those formats had one column
        return []
    prefix = f"{family.name}{FAMILY_SEPARATOR}{family.by[0]}"
    is_unrecorded = (
        f"startsWith(name, {sql.quote_string(prefix)}) AND name NOT IN ({store.build_select(GROUPS, 'name')})"
    )
    rows = store.read(
        MODELS,
        "name, JSONExtractString(details, 'spec', 'where') AS filter, "
        "JSONExtractString(details, 'spec', 'template') AS template",
        where=f"NOT pruned AND {is_unrecorded}",
        tail="ORDER BY name, version DESC LIMIT 1 BY name",
    )
    statuses = []
    for row in rows:
        suffix = row["name"].removeprefix(prefix)
        digits = suffix[1:].encode().hex().upper() if suffix.startswith("=") else None
        group = Group(by=family.by, types=family.types, hex_values=(digits,))
        status = build_pending_status(group, family.spec, family.run_group)
        if status.name == row["name"] and row["filter"].endswith(group.condition):
            is_same_filter = row["template"] == family.spec.template or row["filter"] == group.spec(family.spec).where
            statuses.append(status if is_same_filter else status.replace(selection=""))
    return statuses


def migrate_labels(store: Store, groups: Collection[GroupStatus], cluster: str | None) -> None:
    """
    Move the labels of each of `groups` that has a table of its own to the family's, and renew its views.

    The group's table is dropped last, so the next call finishes an interrupted one.

    :param cluster: The source's cluster.
    """
    table_names = set(store.tables.list_by_prefix(LABELS_TABLE_PREFIX))
    for group in groups if table_names else ():
        if get_labels_table(store, group.name).name in table_names:
            log.info("Moving the labels of %s to the table of its family", group.name)
            _migrate_group(store, group, cluster)


def _migrate_group(store: Store, group: GroupStatus, cluster: str | None) -> None:
    with store.acquire_lease(group.name) as lease:
        old_table = get_labels_table(store, group.name)
        if not old_table.list_stored_parts():  # a concurrent run was faster
            return
        label_types = get_label_types(store.tables.query_column_types(old_table.name)["id"])
        old_table = replace(old_table, columns=label_types, cluster=cluster)
        old_table.ensure_columns()  # raises unless both tables are on the same servers
        table = group_labels.create_group_labels_table(store, group.family, group, label_types, cluster)
        columns = group_labels.build_group_columns_sql(group, group_labels.MIGRATED_PARTITION)
        query = sql.build_select(columns | {column: column for column in label_types}, old_table.parts[0].path)
        keys = [(group.name, row["version"]) for row in store.read(MODELS, "version", name=group.name)]
        if keys:
            with table.stage_rows(query) as staging:
                group_labels.attach_labels(staging, keys)
        save_group_statuses(store, [group])
        if published := find_published(store, group.name):
            renew_views(store, lease, load_state_for_update(store, published, published), published)
        lease.check()
        old_table.drop()
