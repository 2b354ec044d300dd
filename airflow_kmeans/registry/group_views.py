"""Creates and drops the views of single groups, which exist only on request."""

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.registry.families import find_group, list_group_names, split_into_pages
from airflow_kmeans.registry.label_history import get_changes_table
from airflow_kmeans.registry.name_state import load_state_for_update
from airflow_kmeans.registry.publishing import renew_views
from airflow_kmeans.registry.store import Store
from airflow_kmeans.registry.versions import load_model
from airflow_kmeans.registry.views import list_view_names


def create_group_views(store: Store, name: str) -> None:
    """Run `Registry.create_group_views` on an open `store`."""
    if not find_group(store, name):
        raise _build_no_group_error(store, name)
    with store.acquire_lease(name) as lease:
        published = load_model(store, name)
        renew_views(store, lease, load_state_for_update(store, published, published), published, creates_all=True)


def drop_group_views(store: Store, name: str) -> None:
    """Run `Registry.drop_group_views` on an open `store`."""
    names = [name] if find_group(store, name) else list_group_names(store, name)
    if not names:
        raise _build_no_group_error(store, name)
    with store.acquire_lease(name) as lease:
        existing_tables = set(store.tables.list_by_prefix("kmeans_"))
        for page in split_into_pages(names):
            lease.check()
            # The changes go first: a history that missed a publish must not be continued.
            store.tables.drop_known(*existing_tables & {get_changes_table(store, group).name for group in page})
            store.tables.drop_known(*existing_tables & {view for group in page for view in list_view_names(group)})


def _build_no_group_error(store: Store, name: str) -> KMeansError:
    return KMeansError(
        f"The database {store.database!r} has no group {name!r}. Registry.groups lists the groups of a family. "
        "Groups that an earlier release stored join their family in its next run."
    )
