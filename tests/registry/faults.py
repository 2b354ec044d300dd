"""Injects a fault just before one of its statements, each of which is logged before it is sent."""

import itertools
import logging
import re
from contextlib import contextmanager


class Crash(BaseException):
    """Simulates the death of the process: the product does not catch it."""


@contextmanager
def before_statement(pattern, action, after=0):
    """Call `action` once, when a statement starts with `pattern` and `after` such statements have been sent."""
    count = itertools.count()

    def filter_record(record):
        if re.match(pattern, record.getMessage()) and next(count) == after:
            action()
        return False

    with _filter_statements(filter_record):
        yield


@contextmanager
def _filter_statements(filter_record):
    logger = logging.getLogger("airflow_kmeans.sql")
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addFilter(filter_record)
    try:
        yield
    finally:
        logger.removeFilter(filter_record)
        logger.setLevel(level)


def failing_at(pattern, error=Crash, after=0):
    def fail():
        raise error

    return before_statement(pattern, fail, after)


@contextmanager
def record_statements():
    """Yield a list that receives each statement that is sent inside the block."""
    statements = []
    with _filter_statements(lambda record: statements.append(record.getMessage())):
        yield statements
