"""How the groups of a family are ordered, and how their files are named."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from airflow_kmeans.clickhouse.sql import slugify
from airflow_kmeans.registry.families import GroupStatus

#: The states, from the one that needs attention most.
STATE_ORDER = ("failed", "kept_back", "pending", "too_small", "published", "retired")


def sort_groups(statuses: Iterable[GroupStatus]) -> list[GroupStatus]:
    """Return `statuses` in `STATE_ORDER`, and by descending size within a state."""
    return sorted(statuses, key=lambda status: (STATE_ORDER.index(status.state), -status.row_count))


def count_states(statuses: Iterable[GroupStatus]) -> dict[str, int]:
    """Return the number of groups in each state that occurs, in `STATE_ORDER`."""
    counts: Counter[str] = Counter(status.state for status in statuses)
    return {state: counts[state] for state in STATE_ORDER if counts[state]}


def build_group_path(path: Path, status: GroupStatus) -> Path:
    """Return the path of one group's file beside `path`, such as `out-north.html` for `out.html`."""
    value = status.values[0] if len(status.by) == 1 else status.name.removeprefix(f"{status.family}:")
    return path.with_stem(f"{path.stem}-{'is-NULL' if value is None else slugify(value)}")
