"""An auth manager with a permission that Airflow's simple one cannot express."""

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class RestrictedLogsAuthManager(SimpleAuthManager):
    """Denies task logs to the user `runs_only`."""

    def is_authorized_dag(self, *, user, access_entity=None, **arguments):
        if user.username == "runs_only" and access_entity == DagAccessEntity.TASK_LOGS:
            return False
        return super().is_authorized_dag(user=user, access_entity=access_entity, **arguments)
