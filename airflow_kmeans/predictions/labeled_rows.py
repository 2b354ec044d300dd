"""Rows with their predictions, as SQL."""

from collections.abc import Sequence
from typing import NamedTuple

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.scans.source import Source


class LabeledRows(NamedTuple):
    """
    A source, and the SQL for the predictions of its rows.

    :param results: The SQL of each result column, which uses the aliases in `definitions`.
    :param has_names: Whether any cluster has a name.
    :param rows_without_model: The row count of the groups that have no model, by their state.
    """

    source: Source
    results: dict[str, str]
    definitions: dict[str, str]
    has_names: bool
    rows_without_model: dict[str, int]

    def build_query(self, copied_columns: Sequence[str], constants: Sequence[str] = (), on_shard: bool = False) -> str:
        """Return the query for `copied_columns`, `results` and `constants`. `on_shard` reads a shard's local table."""
        source = self.source
        copied = {str(index): source.read(column) for index, column in enumerate(copied_columns)}
        literals = {f"constant_{index}": sql.quote_string(value) for index, value in enumerate(constants)}
        table = (on_shard and source.location.local) or source.location.table
        columns = copied | self.results | literals
        return sql.build_select(columns, table, definitions=self.definitions, where=source.condition)
