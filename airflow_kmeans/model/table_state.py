"""
Proves from the metadata of a MergeTree table's parts that a partition has the same rows as before.

Two proofs are accepted. Either the parts have the same checksums, or each new part is a merge of earlier ones.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from airflow_kmeans.record import Record

# A server's start time is computed from its uptime, so it varies between two queries.
_START_TIME_TOLERANCE_SECONDS = 2


class Part(NamedTuple):
    """
    An active part on one server.

    :param data_version: The number of its last mutation or applied patch, or else `min_block`.
    :param checksum: The hash of all its files.
    :param is_patch: It holds the changes of a lightweight update.
    """

    server_id: str
    min_block: int
    max_block: int
    level: int
    data_version: int
    row_count: int
    checksum: str
    modified_at: int
    is_patch: bool


class BlockCounter(NamedTuple):
    """
    Identifies the counter from which a table on one server takes its block numbers.

    Loading the table, as in a restart or an ATTACH TABLE, resets it to the highest number of the remaining parts. A
    partition that was dropped before that and is inserted again can get the block numbers that it had.

    :param loaded_part_count: The number of parts that the server has loaded from disk, for all tables.
    """

    table_uuid: str
    server_started_at: int
    loaded_part_count: int

    def continues(self, earlier: "BlockCounter") -> bool:
        """Return True if the server has loaded no table with parts since `earlier`."""
        return (
            self.table_uuid == earlier.table_uuid
            and self.loaded_part_count == earlier.loaded_part_count
            and abs(self.server_started_at - earlier.server_started_at) <= _START_TIME_TOLERANCE_SECONDS
        )


class TableState(Record):
    """
    The parts of a table at one time, on all its servers.

    :param parts: By partition id.
    :param counters: By server id. A server has none if a merge can change values there, or if other servers assign
        block numbers too.
    """

    parts: dict[str, tuple[Part, ...]]
    counters: dict[str, BlockCounter]

    def select_partitions(self, partition_ids: Collection[str]) -> "TableState":
        """Return the state of only the partitions with `partition_ids`."""
        return self.replace(parts={key: parts for key, parts in self.parts.items() if key in partition_ids})

    def find_unchanged_partitions(self, earlier: "TableState") -> set[str]:
        """Return the ids of the partitions that are proven to have the same rows as in `earlier`."""
        pairs = {key: (earlier.parts[key], parts) for key, parts in self.parts.items() if key in earlier.parts}
        # Loading an empty table resets its counter without loading a part. A surviving part rules that out.
        surviving_servers = {part.server_id for old, new in pairs.values() for part in set(old) & set(new)}
        continued_servers = {
            server_id
            for server_id in surviving_servers & self.counters.keys() & earlier.counters.keys()
            if self.counters[server_id].continues(earlier.counters[server_id])
        }
        return {
            key
            for key, (old, new) in pairs.items()
            if _list_checksums(old) == _list_checksums(new) or _is_only_merged(old, new, continued_servers)
        }


def _list_checksums(parts: Sequence[Part]) -> list[tuple[str, int]]:
    """A patch addresses rows by their part's name, so with any patch the block numbers count too."""
    has_patch = any(part.is_patch for part in parts)
    return sorted((part.checksum, part.min_block if has_patch else 0) for part in parts)


def _is_only_merged(old: Sequence[Part], new: Sequence[Part], continued_servers: Collection[str]) -> bool:
    """Return True if each of the `new` parts is one of the `old` ones or a merge of them, and no old one is left."""
    if any(part.is_patch for part in (*old, *new)):
        return False
    remaining = set(old) - set(new)
    for part in set(new) - set(old):
        sources = [
            source
            for source in remaining
            if source.server_id == part.server_id and part.min_block <= source.min_block <= part.max_block
        ]
        if not (part.server_id in continued_servers and sources and _is_merge(part, sources)):
            return False
        remaining -= set(sources)
    return not remaining


def _is_merge(part: Part, sources: Sequence[Part]) -> bool:
    """Return True if `part` has exactly the blocks of `sources`, all their rows, and no later mutation than any."""
    return (
        part.min_block == min(source.min_block for source in sources)
        and part.max_block == max(source.max_block for source in sources)
        and part.level > max(source.level for source in sources)
        and part.row_count == sum(source.row_count for source in sources)
        and part.data_version <= min(source.data_version for source in sources)
    )
