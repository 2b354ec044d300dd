"""Upgrades a stored definition of group means when it is read."""

import json
from typing import Any

from airflow_kmeans.group_means.definition import Definition


def parse_definition(stored_json: str) -> Definition:
    """Return the current `Definition` for `stored_json`, which may be of any stored format."""
    return Definition.model_validate(migrate_definition(json.loads(stored_json)))


def migrate_definition(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the stored `fields` in the current format."""
    if "incremental" not in fields:  # format 1 always kept sums, in a table with other columns
        return fields | {"incremental": True, "sums_schema_version": 1}
    return fields
