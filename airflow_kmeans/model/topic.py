"""The subject of a cluster of texts."""

from airflow_kmeans.record import Record


class Topic(Record):
    """
    The summary of the texts of one cluster.

    :param words: Its most distinguishing words, best first.
    :param texts: The texts of the rows nearest to its centre.
    """

    words: list[str]
    texts: list[str]
