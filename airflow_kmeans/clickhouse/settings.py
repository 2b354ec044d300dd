"""
The settings that the product's SQL relies on, whatever the user's profile says.

A profile's limits and filters on tables stay in force, as do the settings that give the user's own SQL its meaning,
such as `join_use_nulls`.
"""

from collections.abc import Mapping

from airflow_kmeans.clickhouse import sql

Settings = Mapping[str, int | float | str]

_LIMIT_NAMES = ("read", "timeout", "result", "group_by", "sort", "set", "distinct", "join", "transfer")

ARITHMETIC: Settings = {"sql_compatible_division_for_integers": 0}
#: A query reads every row or fails, and means the same for every user.
READ: Settings = {
    "skip_unavailable_shards": 0,
    "fallback_to_stale_replicas_for_distributed_queries": 0,
    "distributed_group_by_no_merge": 0,
    "use_query_cache": 0,
    "apply_deleted_mask": 1,
    "limit": 0,
    "offset": 0,
    "additional_result_filter": "",
    "max_expanded_ast_elements": 2**30,
    "enable_analyzer": 1,
    "enable_positional_arguments": 1,
    "prefer_column_name_to_alias": 0,
    "asterisk_include_virtual_columns": 0,
    **ARITHMETIC,
    "aggregate_functions_null_for_empty": 0,
    "empty_result_for_aggregation_by_empty_set": 0,
    **{f"{limit}_overflow_mode": "throw" for limit in _LIMIT_NAMES},
    **{f"{limit}_overflow_mode_leaf": "throw" for limit in ("read", "timeout")},
}
DESCRIBE: Settings = {
    "describe_compact_output": 0,
    "describe_include_subcolumns": 0,
    "describe_include_virtual_columns": 0,
}
ARROW: Settings = {"output_format_arrow_compression_method": "none", "output_format_arrow_string_as_string": 1}
PARQUET: Settings = {"output_format_parquet_string_as_string": 1}

#: A write is stored when it returns, even if the same rows were written before.
WRITE: Settings = {
    "async_insert": 0,
    "insert_deduplicate": 0,
    "deduplicate_insert": "disable",
    "deduplicate_insert_select": "disable",
}
#: Otherwise the shards would run the whole statement themselves, against tables that they do not have.
INSERT_SELECT: Settings = {"parallel_distributed_insert_select": 0}
CREATE: Settings = {"create_if_not_exists": 0, "data_type_default_nullable": 0}
ANY_SIZE: Settings = {"max_table_size_to_drop": 0, "max_partition_size_to_drop": 0}
#: In recent releases it is an error by default that there is no query to kill.
KILL: Settings = {"kill_throw_if_noop": 0}

#: These go with the request, because the server needs them before it has read a query's own.
LONG_QUERY: Settings = {"max_query_size": 2**30, "max_ast_elements": 2**30}

#: Left out where the profile locks them. Any other locked setting fails the query.
OPTIONAL_SETTING_NAMES = {
    "database_replicated_allow_replicated_engine_arguments",
    "enable_parallel_replicas",
    "log_comment",
    "send_progress_in_http_headers",
    "http_headers_progress_interval_ms",
}


def format_assignments(settings: Settings) -> str:
    """Return `settings` as the list of a SETTINGS clause."""
    return ", ".join(
        f"{key} = {sql.quote_string(value) if isinstance(value, str) else value}" for key, value in settings.items()
    )


def append_settings(statement: str, settings: Settings) -> str:
    """Return `statement` with a SETTINGS clause, so that a logged query can be pasted into a client."""
    return f"{statement}\nSETTINGS {format_assignments(settings)}" if settings else statement
