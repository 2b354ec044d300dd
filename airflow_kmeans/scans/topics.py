"""Finds each cluster's distinguishing words and typical texts in the text columns of a profile."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.features.encodings import unwrap_type
from airflow_kmeans.features.relation import PointRelation
from airflow_kmeans.model.topic import Topic
from airflow_kmeans.scans.source import Source
from airflow_kmeans.scans.stop_words import STOP_WORDS

_WORD_COUNT = 10
_TEXT_COUNT = 3
_MAX_READ_LENGTH = 4000
_MAX_STORED_LENGTH = 300
# A word must be this many times as frequent in a cluster as in the others. That drops "the" in any language.
_MIN_LIFT = 3
# If no such word reaches this share of the cluster's top score, other clusters share its subject and lift is ignored.
_MIN_SCORE_SHARE = 0.75
_MAX_WORD_LENGTH = 40
# A value with this many words is a sentence. Distinct values up to `_MAX_LABEL_COUNT` are treated as labels.
_MIN_SENTENCE_WORDS = 4
_MIN_SENTENCE_SHARE = 0.02
_MAX_LABEL_COUNT = 20
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\x{30FC}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_UNSPACED_RUN = sql.quote_string(f"[{_UNSPACED_SCRIPTS}]+")
# A word has at least one letter. An apostrophe, a zero-width non-joiner or a zero-width joiner does not end it.
_WORD = sql.quote_string(r"\pN*\pL[\pL\pM\pN]*(?:['\x{200C}\x{200D}]+[\pL\pM\pN]+)*")
_CHARACTER = sql.quote_string(r"\PM\pM*")
# Applied before lowerUTF8, which expands U+0130 to "i" and a combining dot. U+00AD is the soft hyphen.
_REPLACEMENTS = {"\u0130": "i", "\u2019": "'", "\u00ad": ""}
# A block holds each row's words beside its distance from every cluster.
_SETTINGS = {"max_block_size": 1024}


class AssignmentSql(Protocol):
    """SQL for a row's cluster index and its cost there, over the named steps `definitions`."""

    @property
    def definitions(self) -> dict[str, str]: ...
    @property
    def cluster(self) -> str: ...
    @property
    def cost(self) -> str: ...


def find_topics(
    db: Connection, source: Source, rows: PointRelation, assignment: AssignmentSql, columns: Sequence[str]
) -> dict[int, Topic]:
    """Return the topic of each cluster that has text in `columns`, by cluster index. Other columns are ignored."""
    texts = [f"nullIf({source.read(column)}, '')" for column in find_text_columns(db, source, columns)]
    if not texts:
        return {}
    text = f"leftUTF8(toValidUTF8(arrayStringConcat({sql.format_array(texts)}, ' · ')), {_MAX_READ_LENGTH})"
    words = defaultdict(list)
    for row in db.query_rows(_build_top_words_query(rows, assignment, text), {**rows.build_settings(), **_SETTINGS}):
        words[row["cluster"]].append(row["word"])
    # The nearest rows may be copies of one text, so more are selected than are stored.
    truncated = build_truncation_sql(text, _MAX_STORED_LENGTH)
    nearest_first = f"groupArraySorted({10 * _TEXT_COUNT})(({assignment.cost}, {truncated}))"
    typical = rows.build_select(
        {"cluster": assignment.cluster, "texts": f"arrayDistinct(arrayMap(_km_pair -> _km_pair.2, {nearest_first}))"},
        definitions=assignment.definitions,
        where=f"notEmpty({text})",
        group_by=["cluster"],
        order_by=["cluster"],
    )
    return {
        row["cluster"]: Topic(words=words[row["cluster"]], texts=row["texts"][:_TEXT_COUNT])
        for row in db.query_rows(typical, {**rows.build_settings(), **_SETTINGS})
    }


def find_text_columns(db: Connection, source: Source, columns: Sequence[str]) -> list[str]:
    """Return the `columns` that hold sentences or many distinct phrases, rather than codes, addresses or labels."""
    return [
        column
        for column in columns
        if unwrap_type(source.get_type(column)) == "String" and _query_is_text(db, source, column)
    ]


def build_truncation_sql(text: str, length: int) -> str:
    """Return SQL that truncates `text` to `length` characters and an ellipsis."""
    return f"if(lengthUTF8({text}) > {length}, concat(leftUTF8({text}, {length}), '…'), {text})"


def _query_is_text(db: Connection, source: Source, column: str) -> bool:
    """Classify a column from all its non-empty values, so that the result is independent of row order."""
    word = sql.quote_string(rf"[{_UNSPACED_SCRIPTS}]{{2}}|[^\s{_UNSPACED_SCRIPTS}]+")
    text = f"toValidUTF8(leftUTF8(ifNull({source.read(column)}, ''), {_MAX_STORED_LENGTH}))"
    is_sentence = f"_km_word_count >= {_MIN_SENTENCE_WORDS}"
    aggregates = {
        "mean_word_count": "avg(_km_word_count)",
        "distinct_values": f"uniq({text})",
        "sentence_share": f"avg({is_sentence})",
        "distinct_sentences": f"uniqIf({text}, {is_sentence})",
    }
    definitions = {"_km_word_count": f"countMatches({text}, {word})"}
    statistics = db.query_row(source.build_select(aggregates, definitions=definitions, where=f"notEmpty({text})"))
    if statistics["distinct_sentences"] > _MAX_LABEL_COUNT and statistics["sentence_share"] >= _MIN_SENTENCE_SHARE:
        return True
    min_word_count = 2 if statistics["distinct_values"] > _MAX_LABEL_COUNT else _MIN_SENTENCE_WORDS
    return bool(statistics["mean_word_count"] >= min_word_count)


def _build_words_sql(text: str) -> str:
    """Return SQL for the lowercase words of `text`. In a script without spaces, each character bigram is a word."""
    normalized = f"replaceRegexpAll({text}, {_UNSPACED_RUN}, ' ')"
    for character, replacement in _REPLACEMENTS.items():
        normalized = f"replaceAll({normalized}, {sql.quote_string(character)}, {sql.quote_string(replacement)})"
    spaced = f"extractAll(lowerUTF8({normalized}), {_WORD})"
    pairs = f"arrayMap(_km_pair -> arrayStringConcat(_km_pair), arrayShingles(extractAll(_km_run, {_CHARACTER}), 2))"
    return f"arrayConcat({spaced}, arrayFlatten(arrayMap(_km_run -> {pairs}, extractAll({text}, {_UNSPACED_RUN}))))"


def _build_top_words_query(rows: PointRelation, assignment: AssignmentSql, text: str) -> str:
    """
    Return the query for each cluster's top words by class-based TF-IDF, as in BERTopic's `reduce_frequent_words`.

    A word's score is sqrt(its count in the cluster) * log(1 + words per cluster / its count in all clusters).
    The last bits of a weighted count depend on row order, so scores are ranked in Float32, and ties by word.
    """
    # A WHERE on the counts would be pushed down to the shards of a Distributed table, which reject the result.
    words = f"arrayFilter(_km_term -> lengthUTF8(_km_term) BETWEEN 2 AND {_MAX_WORD_LENGTH}, {_build_words_sql(text)})"
    # The cluster goes inside the join, so that it is found once for each row and not once for each word.
    occurrences = f"arrayJoin(arrayMap(_km_word -> ({assignment.cluster}, _km_word), {words}))"
    counts = rows.build_select(
        {"cluster": "_km_occurrence.1", "word": "_km_occurrence.2", "frequency": rows.total_weight},
        definitions={**assignment.definitions, "_km_occurrence": occurrences},
        group_by=["cluster", "word"],
    )
    columns = ", ".join(f"{sql.get_output_alias(column)} AS {column}" for column in ("cluster", "word", "frequency"))
    return f"""SELECT cluster, word
FROM (
    SELECT cluster, word, sqrt(frequency) * log(1 + total / clusters / word_total) AS score,
        frequency * (total - cluster_total) >= {_MIN_LIFT} * (word_total - frequency) * cluster_total AS has_lift,
        max(score * has_lift) OVER (PARTITION BY cluster) AS top_score_with_lift,
        max(score) OVER (PARTITION BY cluster) AS top_score
    FROM (
        SELECT {columns},
            sum(frequency) OVER (PARTITION BY word) AS word_total,
            sum(frequency) OVER (PARTITION BY cluster) AS cluster_total,
            sum(frequency) OVER () AS total, uniqExact(cluster) OVER () AS clusters
        FROM ({counts})
    )
    WHERE word NOT IN {sql.format_strings(STOP_WORDS)}
)
WHERE has_lift OR top_score_with_lift < {_MIN_SCORE_SHARE} * top_score
ORDER BY cluster, toFloat32(score / top_score) DESC, word
LIMIT {_WORD_COUNT} BY cluster"""
