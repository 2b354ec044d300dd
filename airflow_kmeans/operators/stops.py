"""
Detects that a DAG run was marked as failed or as a success before its end.

Airflow then sets the running tasks to that state and skips the pending ones. While a teardown is pending, it records
nothing on the run itself, so the task states are the only evidence.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import AirflowException

from airflow_kmeans import compat

if TYPE_CHECKING:
    from airflow.sdk import Context

_EXTERNALLY_SET_STATES = ["failed", "success", "skipped", "restarting"]
_RULES_THAT_PROPAGATE_SKIPS = ("all_success", "none_failed_min_one_success")
_RULES_THAT_IGNORE_SKIPS = ("none_failed", "all_done", "always")
_RULES_THAT_PROPAGATE_FAILURES = (*_RULES_THAT_PROPAGATE_SKIPS, "none_failed")


def check_not_stopped(context: Context) -> None:
    """
    Raise `AirflowException` if this task instance was marked or cleared while it ran.

    Airflow signals the process only at its next heartbeat, and Airflow 3 lets it continue after that signal.
    """
    ti = context["ti"]
    if context.get("test_mode"):  # `airflow tasks test` leaves the state of an earlier execution in the database
        return

    def count_instances(states: list[str]) -> int:
        return compat.count_tasks(context, [ti.task_id], states, map_index=ti.map_index)

    if count_instances(_EXTERNALLY_SET_STATES) and not count_instances(["running"]):
        # Not AirflowFailException, with which Airflow 2 would overwrite the state that was set.
        raise AirflowException(
            f"Task {ti.task_id!r} was marked or cleared while it ran, so its remaining writes are canceled."
        )


def has_externally_skipped_task(context: Context, task_ids: Collection[str]) -> bool:
    """Return True if one of `task_ids` was skipped, and not by a trigger rule, a branch or itself."""
    if not compat.count_tasks(context, list(task_ids), ["skipped"]):
        return False
    tasks = map(context["dag"].get_task, task_ids)
    return any(_has_state(context, [task], "skipped") and _is_externally_skipped(context, task) for task in tasks)


def _is_externally_skipped(context: Context, task: Any) -> bool:
    rule, upstream = task.trigger_rule, task.upstream_list
    if any(map(_can_skip_downstream, upstream)):
        return False
    if _has_state(context, upstream, "skipped") and (
        rule not in _RULES_THAT_IGNORE_SKIPS or any(map(_can_override_trigger_rules, task.get_flat_relatives(True)))
    ):
        return False
    has_failed_upstream = _has_state(context, upstream, "failed")
    if has_failed_upstream and rule in _RULES_THAT_PROPAGATE_FAILURES:
        return True  # the scheduler would have set upstream_failed
    is_runnable = rule in (*_RULES_THAT_PROPAGATE_SKIPS, *_RULES_THAT_IGNORE_SKIPS) or (
        rule == "one_failed" and has_failed_upstream
    )
    # The scheduler also skips a task that is mapped over an empty list.
    return is_runnable and not task.get_needs_expansion() and compat.is_skipped_before_start(context, task.task_id)


def _has_state(context: Context, tasks: Iterable[Any], state: str) -> bool:
    return compat.count_tasks(context, [task.task_id for task in tasks], [state]) > 0


def _can_skip_downstream(task: Any) -> bool:
    return hasattr(task.operator_class, "skip_all_except")


def _can_override_trigger_rules(task: Any) -> bool:
    """Return True for a setup or a short circuit. Both can skip indirect downstream tasks under any trigger rule."""
    is_own_branch = task.operator_class.__module__.startswith("airflow_kmeans.")
    return bool(task.is_setup) or (_can_skip_downstream(task) and not is_own_branch)
