"""The exception types that callers handle."""


class KMeansError(Exception):
    """Invalid settings, invalid data or missing access. The message names the cause and the fix."""


class UnavailableError(KMeansError):
    """A transient ClickHouse error. Airflow retries a task after this error, and after no other `KMeansError`."""


class SourceNotFoundError(KMeansError):
    """The source table or view does not exist, or the user has no SELECT grant on it."""
