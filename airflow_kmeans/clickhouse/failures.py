"""Translates the client's errors into permanent and transient ones, with messages that name the cause."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from clickhouse_connect.driver.exceptions import ClickHouseError, OperationalError, ProgrammingError, StreamFailureError
from urllib3.exceptions import HTTPError, ReadTimeoutError

from airflow_kmeans.errors import KMeansError, UnavailableError

SCRATCH_PREFIX = "kmeans_scratch_"
STAGING_PREFIX = "kmeans_draft_"


class PermanentQueryError(KMeansError):
    """ClickHouse refused a query, and would refuse it again. `reason` is its name for the error."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class RetryableRequestError(UnavailableError):
    """ClickHouse rejected a request before it had any effect, so it is safe to send again."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


class QueryCancelledError(UnavailableError):
    """A query was killed, or not sent because its task must stop. No caller may fall back to another query."""


class ConnectionLostError(UnavailableError):
    """No complete response arrived from ClickHouse, so the request may be finished, failed or still running."""


class HeaderOverflowError(ConnectionLostError):
    """A proxy closed a request after enough progress headers to fill its buffer. Later requests ask for fewer."""


class UnfinishedError(UnavailableError):
    """A replicated change was logged, but an inactive replica has not applied it, or its mutation failed."""


_INVALID_SQL_ADVICE = "ClickHouse cannot run the query. Check the features, the filter and any SQL of your own."
_ADVICE_BY_REASONS = {
    "AUTHENTICATION_FAILED REQUIRED_PASSWORD WRONG_PASSWORD UNKNOWN_USER": (
        "ClickHouse refused the user name or the password. Check the connection."
    ),
    "READONLY": "This ClickHouse user is read-only, but a run stores its results. Use a user who may write.",
    "ACCESS_DENIED": "This ClickHouse user lacks a grant. Give the one named here.",
    "SETTING_CONSTRAINT_VIOLATION": "This ClickHouse user may not change a setting that the run needs.",
    "TOO_MANY_ROWS TOO_MANY_BYTES TOO_MANY_ROWS_OR_BYTES INDEX_NOT_USED SET_SIZE_LIMIT_EXCEEDED": (
        "A query broke a limit in this ClickHouse user's profile. Have the limit lifted, or use another user."
    ),
    "UNKNOWN_DATABASE UNKNOWN_TABLE": "A database or table does not exist.",
    "UNKNOWN_IDENTIFIER UNKNOWN_FUNCTION SYNTAX_ERROR ILLEGAL_TYPE_OF_ARGUMENT ILLEGAL_TYPE_OF_COLUMN_FOR_FILTER "
    "NUMBER_OF_ARGUMENTS_DOESNT_MATCH NO_COMMON_TYPE TYPE_MISMATCH ILLEGAL_AGGREGATION NOT_AN_AGGREGATE BAD_ARGUMENTS "
    "ILLEGAL_COLUMN ILLEGAL_DIVISION CANNOT_PARSE_TEXT CANNOT_PARSE_NUMBER CANNOT_PARSE_DATE CANNOT_PARSE_DATETIME "
    "CANNOT_CONVERT_TYPE NOT_IMPLEMENTED SIZES_OF_ARRAYS_DONT_MATCH CANNOT_PARSE_UUID CANNOT_PARSE_BOOL "
    "CANNOT_PARSE_IPV4 CANNOT_PARSE_IPV6 CANNOT_COMPILE_REGEXP ARGUMENT_OUT_OF_BOUND DECIMAL_OVERFLOW UNKNOWN_TYPE "
    "INCORRECT_RESULT_OF_SCALAR_SUBQUERY UNKNOWN_ELEMENT_OF_ENUM CANNOT_INSERT_NULL_IN_ORDINARY_COLUMN "
    "TOO_FEW_ARGUMENTS_FOR_FUNCTION TOO_MANY_ARGUMENTS_FOR_FUNCTION UNKNOWN_AGGREGATE_FUNCTION AMBIGUOUS_IDENTIFIER "
    "AMBIGUOUS_COLUMN_NAME MULTIPLE_EXPRESSIONS_FOR_ALIAS CYCLIC_ALIASES INVALID_JOIN_ON_EXPRESSION ILLEGAL_FINAL "
    "UNSUPPORTED_METHOD SUPPORT_IS_DISABLED UNKNOWN_SETTING UNEXPECTED_EXPRESSION "
    "FUNCTION_THROW_IF_VALUE_IS_NON_ZERO": _INVALID_SQL_ADVICE,
    "UNKNOWN_QUERY_PARAMETER": "The source is a view with parameters. Give their values in a Query.",
    "TABLE_SIZE_EXCEEDS_MAX_DROP_SIZE_LIMIT": "A table of the results is too large for this user to drop.",
    "TABLE_ALREADY_EXISTS": "A table of that name exists already.",
}
_PERMANENT_ERRORS = {reason: advice for reasons, advice in _ADVICE_BY_REASONS.items() for reason in reasons.split()}
_TRANSIENT_ERRORS = {
    **dict.fromkeys(
        ("ALL_CONNECTION_TRIES_FAILED", "NETWORK_ERROR", "ATTEMPT_TO_READ_AFTER_EOF", "SOCKET_TIMEOUT"),
        "A shard cannot be reached, and no model is made from part of the rows.",
    ),
    "ALL_REPLICAS_ARE_STALE": (
        "A shard cannot be reached, or lacks the table, or lags behind. No model is made from part of the rows."
    ),
    "TOO_FEW_LIVE_REPLICAS": (
        "Too few replicas are active: a write needs a majority. If all are up, the {shard} macro has split the table. "
        "Create the Replicated database with a shard name that is a macro with one value on all servers."
    ),
    "QUERY_WAS_CANCELLED": "A query was cancelled.",
    "MEMORY_LIMIT_EXCEEDED": "A query ran out of memory. Raise max_memory_usage, or lower max_threads.",
    "TIMEOUT_EXCEEDED": "A query ran out of time. Raise max_execution_time.",
}
_RETRYABLE_ERRORS = {
    "SESSION_NOT_FOUND": "The server that has this connection's session is not answering.",
    "UNSATISFIED_QUORUM_FOR_PREVIOUS_WRITE": "The replicas have not yet confirmed an earlier write.",
    "REPLICA_IS_NOT_IN_QUORUM": "A replica lags behind.",
}


@contextmanager
def translate_errors() -> Iterator[None]:
    """Translate the client's errors into a `PermanentQueryError`, or an `UnavailableError` where a retry may help."""
    try:
        yield
    except (ClickHouseError, StreamFailureError, HTTPError) as error:
        reason = getattr(error, "name", None) or ""
        detail = _extract_detail(str(error))
        if isinstance(error, ProgrammingError) and not reason:
            raise PermanentQueryError(f"The client refused a setting or an option: {detail}") from None
        if reason == "UNKNOWN_TABLE" and (SCRATCH_PREFIX in detail or STAGING_PREFIX in detail):
            raise UnavailableError(f"A scratch table is gone, and a retry builds it again. {detail}") from None
        if reason == "UNFINISHED":
            raise UnfinishedError(f"A change is not finished on every replica. ClickHouse said: {detail}") from None
        if reason in _RETRYABLE_ERRORS:
            raise RetryableRequestError(f"{_RETRYABLE_ERRORS[reason]} ClickHouse said: {detail}", reason) from None
        if isinstance(error.__cause__, ReadTimeoutError):
            raise UnavailableError(f"ClickHouse did not answer in time. Raise send_receive_timeout. {detail}") from None
        if reason in _PERMANENT_ERRORS:
            raise PermanentQueryError(f"{_PERMANENT_ERRORS[reason]} ClickHouse said: {detail}", reason) from None
        if not reason and isinstance(error, OperationalError | HTTPError):
            raise ConnectionLostError(f"ClickHouse cannot be reached. Check its host, port and TLS. {detail}") from None
        if not reason and "DB::Exception" not in str(error):  # such as a proxy's status 502
            raise ConnectionLostError(f"The request failed without an error code of ClickHouse. {detail}") from None
        advice = _TRANSIENT_ERRORS.get(reason, "A query failed.")
        error_class = QueryCancelledError if reason == "QUERY_WAS_CANCELLED" else UnavailableError
        raise error_class(f"{advice} ClickHouse said: {detail}") from None


@contextmanager
def ignore_refusals(*reasons: str) -> Iterator[None]:
    """Suppress a `PermanentQueryError` whose `reason` is one of `reasons`."""
    try:
        yield
    except PermanentQueryError as error:
        if error.reason not in reasons:
            raise


def _extract_detail(message: str) -> str:
    """Return the server's part of `message`, without the echo of the query."""
    message = message.split("DB::Exception: ", 1)[-1]
    message = re.sub(
        r"[.:]? ?(In scope|in scope|In query|while executing) .*?(?=\. Maybe you meant|$)", "", message, flags=re.S
    )
    return " ".join(message.split())[:600]
