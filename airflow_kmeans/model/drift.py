"""The drift of a version: how its clusters differ from those of the version that it continues."""

from airflow_kmeans.model.matching import Event
from airflow_kmeans.record import Record


class Shift(Record):
    """How far a continued cluster's centroid moved, in the new scaled units, and its share of the rows."""

    cluster_id: int
    shift: float
    share_before: float
    share: float


class Flow(Record):
    """The number of new rows that are in `source` by the old model and in `target` by the new."""

    source: int | None
    target: int
    rows: int


class Move(Record):
    """The number of ids with one cluster in a version and one in a later version. It is None where they are absent."""

    from_cluster: int | None
    to_cluster: int | None
    rows: int


class Drift(Record):
    """
    The difference from a predecessor.

    :param published_sse: Its cost on the new rows, in the new scaled units. None if its features were prepared in
        another way, apart from their scaling.
    """

    against_version: int
    published_k: int
    published_sse: float | None
    shifts: tuple[Shift, ...]
    flows: tuple[Flow, ...]
    events: tuple[Event, ...]

    @property
    def max_shift(self) -> float:
        """The largest centroid shift, or 0 if no cluster was continued."""
        return max((shift.shift for shift in self.shifts), default=0.0)

    @property
    def moved_share(self) -> float:
        """The share of the new rows whose cluster id differs between the two versions."""
        moved_count = sum(flow.rows for flow in self.flows if flow.source != flow.target)
        return moved_count / sum(flow.rows for flow in self.flows)
