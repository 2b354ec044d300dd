"""DAG runs inside the test's own process, through `dag.test()`, on any supported release of Airflow."""

import asyncio
import gc
import json
import time
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

TEST_DAGS = Path(__file__).parents[1] / "dags"
EXAMPLES = Path(__file__).parents[2] / "dags"


def get_release():
    return import_module("airflow_kmeans.compat").RELEASE


@pytest.fixture(scope="session")
def airflow_db():
    import airflow.settings
    from airflow.utils.db import initdb

    Path(airflow.settings.AIRFLOW_HOME).mkdir(exist_ok=True)
    initdb()
    if (3, 0) <= get_release() < (3, 3):  # they would build their API anew for each task, in seconds
        supervisor = import_module("airflow.sdk.execution_time.supervisor")
        supervisor.in_process_api_server = cache(supervisor.in_process_api_server)
    yield
    if get_release() >= (3, 0):  # at exit Airflow would close these connections outside an event loop, with a traceback
        asyncio.run(airflow.settings.async_engine.dispose())


@cache
def load_dags(path):
    """Return the DAGs of a file or directory by id, and store them in Airflow's database."""
    module = import_module("airflow.dag_processing.dagbag" if get_release() >= (3, 2) else "airflow.models.dagbag")
    bag = module.DagBag(path)
    assert not bag.import_errors
    if get_release() < (3, 0):
        bag.sync_to_db()
    else:
        import_module("airflow.dag_processing.bundles.manager").DagBundlesManager().sync_bundles_to_db()
        (module.sync_bag_to_db if get_release() >= (3, 1) else module.DagBag.sync_to_db)(bag, "dags-folder", None)
    return bag.dags


@pytest.fixture
def load_dag(airflow_db, monkeypatch, tmp_path_factory):
    """A function that returns a DAG by its id, from `tests/dags` or from another path, ready for `dag.test()`."""
    sleep = time.sleep  # dag.test() idles for a second after each skipped task
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep(min(seconds, 0.02)))
    # Each dag.test() parses and serializes its whole bundle again. `load_dags` has stored the DAGs, so it can be empty.
    bundle = {
        "name": "dags-folder",
        "classpath": "airflow.dag_processing.bundles.local.LocalDagBundle",
        "kwargs": {"path": str(tmp_path_factory.mktemp("bundle"))},
    }
    monkeypatch.setenv("AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST", json.dumps([bundle]))
    gc.freeze()  # otherwise each full collection traverses all objects of Airflow's API
    yield lambda dag_id, path=TEST_DAGS: load_dags(path)[dag_id]
    gc.unfreeze()


def run_dag_with_spec(dag, spec, **conf):
    """Run a DAG that takes its spec from the run's conf."""
    return dag.test(run_conf={"spec": spec.model_dump(mode="json"), **conf})


def get_task_states(run):
    """Return each task's state, by its label if it is mapped."""
    return {
        task.rendered_map_index if task.map_index >= 0 else task.task_id: task.state
        for task in run.get_task_instances()
    }


def read_xcom(run, task_id, key="return_value"):
    from airflow.utils.session import create_session

    from airflow_kmeans.compat import read_xcom_values

    with create_session() as session:
        (value,) = read_xcom_values(run, task_id, key, session)
    return value


def list_events(run):
    """Return the Asset URI and the version of each event that a run sent. A family's event has no version."""
    from airflow.utils.session import create_session

    model_name = "asset" if get_release() >= (3, 0) else "dataset"
    table = getattr(import_module(f"airflow.models.{model_name}"), f"{model_name.title()}Event")
    with create_session() as session:
        query = session.query(table).filter_by(source_dag_id=run.dag_id, source_run_id=run.run_id).order_by(table.id)
        return [(getattr(event, model_name).uri, event.extra.get("version")) for event in query]
