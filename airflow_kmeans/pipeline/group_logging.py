"""Replaces the stages' log lines for each of many groups by one summary for their batch."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from airflow_kmeans.model.model import Model
from airflow_kmeans.registry.families import GroupStatus

log = logging.getLogger(__name__)

_STAGE_MODULES = ("planning", "initialize", "iterate", "score", "select", "reruns", "identify", "label", "publish")
_MAX_LOGGED_WARNINGS = 10
_is_muted = ContextVar("is_muted", default=False)


@contextmanager
def mute_stage_logs() -> Iterator[None]:
    """Discard what the stages log in this thread. It does not name the group, and would be ten lines for each."""
    for module in _STAGE_MODULES:
        logging.getLogger(f"{__package__}.{module}").addFilter(_filter_record)
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


def log_outcomes(outcomes: Sequence[tuple[GroupStatus, Model | None]]) -> None:
    """Log the number of groups in each state, each failed or rejected group, and the most common warnings."""
    state_counts = Counter(status.state for status, _ in outcomes)
    log.info("Groups by state: %s", ", ".join(f"{count:,} {state}" for state, count in state_counts.most_common()))
    for status, _ in outcomes:
        if status.state == "failed" or status.is_rejected:
            log.warning("The group %s has no new published version. %s", status.label, status.reason)
    labels_by_warning: dict[str, list[str]] = {}
    for status, model in outcomes:
        for warning in model.warnings if model else ():
            labels_by_warning.setdefault(warning, []).append(status.label)
    for warning, labels in sorted(labels_by_warning.items(), key=lambda item: -len(item[1]))[:_MAX_LOGGED_WARNINGS]:
        others = f" and {len(labels) - 1:,} more" if len(labels) > 1 else ""
        log.warning("%s%s: %s", labels[0], others, warning)


def _filter_record(record: logging.LogRecord) -> bool:
    return not _is_muted.get()
