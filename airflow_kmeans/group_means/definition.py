"""What is averaged for each group, and the SQL that reads it from the source."""

from collections.abc import Callable, Mapping

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.location import Location
from airflow_kmeans.clickhouse.view_types import build_type_check_sql, build_type_match_sql
from airflow_kmeans.features.encodings import Array, Encoding
from airflow_kmeans.features.space import Space
from airflow_kmeans.record import Record

#: Returns the SQL for a column of the source from its name.
Reader = Callable[[str], str]

_NUMBER_TYPE_PATTERN = (
    r"(?:LowCardinality\(|Nullable\(|SimpleAggregateFunction\(\w+, )*(?:U?Int\d+|B?Float\d+|Decimal.*|Bool)"
)
_COLUMN_CHANGED_MESSAGE = "A tracked column was renamed or has an incompatible type. Call track_group_means again."


class Definition(Record):
    """
    The stored settings of one name's group means.

    :param keys: The type in which each column to group by is shown.
    :param incremental: Whether a materialized view keeps sums.
    :param deduplication: The MergeTree settings with which the sums deduplicate inserts as the source does.
    :param sums_schema_version: The version of the columns of the sums table. An older table is rebuilt.
    """

    name: str
    location: Location
    keys: dict[str, str]
    encodings: tuple[Encoding, ...]
    incremental: bool
    deduplication: dict[str, int] = {}
    sums_schema_version: int = 2

    @property
    def lengths(self) -> dict[str, int | None]:
        """The length of each feature that is an array, and None for each number."""
        return {encoding.label: encoding.length if isinstance(encoding, Array) else None for encoding in self.encodings}

    @property
    def key_aliases(self) -> list[str]:
        """The output alias of each key."""
        return [sql.get_output_alias(f"key_{index}") for index in range(len(self.keys))]

    def has_same_arguments(self, other: "Definition") -> bool:
        """Return True if `other` has the same source, keys and features, whatever their types were at the time."""
        return (
            self.location.table == other.location.table
            and list(self.keys) == list(other.keys)
            and list(self.lengths.items()) == list(other.lengths.items())
        )

    def has_same_storage(self, other: "Definition") -> bool:
        """Return True if `other` needs the same sums table, or if neither needs one."""
        fields = {"keys", "incremental", "deduplication", "sums_schema_version"}
        return self.model_dump(include=fields) == other.model_dump(include=fields)

    def build_keys_sql(self, read: Reader) -> dict[str, str]:
        """Return SQL for each key in its stored type, by column name. `read` returns the SQL for a source column."""
        return {
            f"key_{index}": f"CAST({read(key)}, {sql.quote_string(key_type)})"
            for index, (key, key_type) in enumerate(self.keys.items())
        }

    def build_vector_sql(self, read: Reader) -> str:
        """Return SQL for a row's features as one Array(Float64)."""
        return Space.from_encodings(self.encodings).build_encoded_vector(lambda feature: read(feature.label)).even_array

    def build_valid_sql(self, read: Reader) -> str:
        """Return the condition that a row's vector is complete and finite."""
        return Space.from_encodings(self.encodings).build_valid_sql(lambda feature: read(feature.label))

    def build_readable_sql(self, read: Reader) -> str:
        """Return the constant condition that the source's columns still have compatible types."""
        keys = (build_type_check_sql(read(key), key_type) for key, key_type in self.keys.items())
        features = (
            build_type_match_sql(read(label), rf"Array\({_NUMBER_TYPE_PATTERN}" if length else _NUMBER_TYPE_PATTERN)
            for label, length in self.lengths.items()
        )
        return sql.join_conditions(*keys, *features)

    def build_means_sql(self, table: str, columns: Mapping[str, str], where: str, unreadable: str) -> str:
        """
        Return the view's query on the rows of `table` that match `where`, with the source's column names.

        :param columns: SQL for the keys, and the aggregates `mean` and `rows`.
        :param unreadable: A condition under which the view fails, because its means would be wrong.
        """
        where = sql.join_conditions(f"NOT throwIf({unreadable}, {sql.quote_string(_COLUMN_CHANGED_MESSAGE)})", where)
        groups = sql.build_select(
            columns, table, where=where, group_by=self.key_aliases, having=f"{sql.get_output_alias('rows')} > 0"
        )
        outputs = dict(zip(self.keys, self.key_aliases, strict=True))
        mean = sql.get_output_alias("mean")
        for encoding, span in Space.from_encodings(self.encodings).iterate_spans():
            if isinstance(encoding, Array):
                outputs[encoding.label] = f"arraySlice({mean}, {span.start + 1}, {span.stop - span.start})"
            else:
                outputs[encoding.label] = f"{mean}[{span.start + 1}]"
        outputs["kmeans_rows"] = f"toUInt64({sql.get_output_alias('rows')})"
        select_list = ", ".join(f"{value} AS {sql.quote_identifier(name)}" for name, value in outputs.items())
        return f"SELECT {select_list} FROM ({groups})"

    def build_direct_means_sql(self) -> str:
        """Return the view's query as a GROUP BY over the source."""
        columns = {
            **self.build_keys_sql(sql.quote_identifier),
            "mean": f"avgForEach({self.build_vector_sql(sql.quote_identifier)})",
            "rows": "count()",
        }
        unreadable = f"NOT ({self.build_readable_sql(sql.quote_identifier)})"
        return self.build_means_sql(
            self.location.table, columns, self.build_valid_sql(sql.quote_identifier), unreadable
        )
