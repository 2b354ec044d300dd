"""The two views that show the published versions of all groups of a family."""

from collections.abc import Mapping

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.settings import append_settings
from airflow_kmeans.registry.families import Family
from airflow_kmeans.registry.group_labels import build_partition_condition, get_group_labels_table, get_key_column_name
from airflow_kmeans.registry.schema import CLUSTERS, GROUPS, NAMES, PUBLISHED
from airflow_kmeans.registry.store import Store
from airflow_kmeans.scans.groups import build_typed_value_sql

FAMILY_VIEW_TYPES = ("clusters", "labels")


def get_family_view_name(view_type: str, family_name: str) -> str:
    """Return the name of a view of a family. `view_type` is "clusters" or "labels"."""
    return f"kmeans_group_{view_type}_{sql.slugify(family_name)}"


def replace_family_views(store: Store, family: Family) -> None:
    """
    Create or replace the clusters view, and the labels view if the family has labels.

    Both follow the groups' pointers, so a publish need not change them. They read with their definer's rights.
    """
    clusters_view, labels_view = (get_family_view_name(view_type, family.name) for view_type in FAMILY_VIEW_TYPES)
    labels_table = get_group_labels_table(store, family.name).name
    queries = {clusters_view: _build_clusters_sql(store, family)}
    if labels_table in store.tables.filter_existing(clusters_view, labels_view, labels_table):
        stored_columns = store.tables.query_column_types(labels_table)
        if stored_columns.keys() >= set(map(get_key_column_name, family.by)):
            queries[labels_view] = _build_labels_sql(store, family)
    for view, query in queries.items():
        store.tables.replace_known_view(view, append_settings(query, store.tables.deployment.read), "definer")


def _build_groups_sql(store: Store, family: Family, columns: str) -> str:
    return store.build_select(GROUPS, columns, where=f"group_by = {sql.format_strings(family.by)}", family=family.name)


def _build_pointers_sql(store: Store, family: Family) -> str:
    return store.build_select(PUBLISHED, "name, version", where=f"name IN ({_build_groups_sql(store, family, 'name')})")


def _build_named_clusters_sql(store: Store, family: Family) -> str:
    """Return the query for the published clusters, with their users' names in `user_name`."""
    clusters = store.build_select(CLUSTERS, "*", where=f"(name, version) IN ({_build_pointers_sql(store, family)})")
    names = store.build_select(NAMES, "name, numbering, cluster_id, cluster_name")
    return (
        "SELECT name, version, cluster_id, ifNull(cluster_name, '') AS user_name, size, centroid, topic_words, "
        f"typical_texts FROM ({clusters}) AS clusters LEFT JOIN ({names}) AS names USING (name, numbering, cluster_id)"
    )


def _build_clusters_sql(store: Store, family: Family) -> str:
    columns = {
        "cluster": "cluster_id",
        "cluster_name": "user_name",
        **{column: column for column in ("size", "centroid", "version", "topic_words", "typical_texts")},
        "model_name": "name",
    }
    keys = [build_typed_value_sql("scan_key", index, column_type) for index, column_type in enumerate(family.types)]
    groups = _build_groups_sql(store, family, "name, scan_key")
    table = f"({_build_named_clusters_sql(store, family)}) AS published INNER JOIN ({groups}) AS members USING (name)"
    return _build_view_sql(family, keys, columns, table)


def _build_labels_sql(store: Store, family: Family) -> str:
    columns = {
        "id": "id",
        "cluster": "cluster",
        "cluster_name": "ifNull(user_name, '')",
        **{column: column for column in ("distance", "version", "model_name")},
    }
    if family.spec.tiers:
        columns["rank"] = "row_number() OVER (PARTITION BY model_name, cluster ORDER BY tier_score DESC, id)"
    keys = [sql.quote_identifier(get_key_column_name(column)) for column in family.by]
    pointers = _build_pointers_sql(store, family)
    is_candidate = build_partition_condition(store, f"(name, version) IN ({pointers})")
    labels = (
        f"SELECT * FROM {get_group_labels_table(store, family.name).path} "
        f"WHERE {is_candidate} AND (model_name, version) GLOBAL IN ({pointers})"
    )
    names = (
        f"SELECT name, cluster_id, user_name FROM ({_build_named_clusters_sql(store, family)}) WHERE user_name != ''"
    )
    table = f"({labels}) AS labels GLOBAL LEFT JOIN ({names}) AS names ON model_name = name AND cluster = cluster_id"
    return _build_view_sql(family, keys, columns, table)


def _build_view_sql(family: Family, keys: list[str], columns: Mapping[str, str], table: str) -> str:
    """Return the query for the group's columns and `columns`. A subquery keeps users' names from hiding others."""
    key_names: list[str] = []
    for column in family.by:
        name = column
        while name in columns or name in key_names or (name != column and name in family.by):
            name = f"group_{name}"
        key_names.append(name)
    values = {str(index): value for index, value in enumerate([*keys, *columns.values()])}
    select_list = ", ".join(
        f"{sql.get_output_alias(key)} AS {sql.quote_identifier(name)}"
        for key, name in zip(values, [*key_names, *columns], strict=True)
    )
    return f"SELECT {select_list} FROM ({sql.build_select(values, table)})"
