"""How many of the source's partitions a run did not have to read."""

from airflow_kmeans.record import Record


class PartitionReuse(Record):
    """
    The partitions of the source whose stored aggregates a run reused, and why it read the others.

    :param reused_count: The number of partitions whose aggregates were reused.
    :param scanned_count: The number of partitions that were read, or None if they could not be listed.
    :param reasons: A sentence for each cause of reading.
    """

    reused_count: int = 0
    scanned_count: int | None = None
    reasons: tuple[str, ...] = ()

    def describe(self) -> str:
        """
        Describe the counts and the reasons.

        :return: The text that the run also logs.
        """
        scanned = "all" if self.scanned_count is None else f"{self.scanned_count:,}"
        return " ".join([f"Partitions: {self.reused_count:,} reused, {scanned} read.", *self.reasons])
