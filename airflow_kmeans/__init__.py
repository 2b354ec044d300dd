"""k-means inside ClickHouse, from an Airflow DAG, from Python or from the command line."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from airflow_kmeans.version import __version__ as __version__

if TYPE_CHECKING:
    from airflow_kmeans.errors import KMeansError as KMeansError
    from airflow_kmeans.exports.json_file import load_model as load_model
    from airflow_kmeans.group_means.tracking import remove_group_means as remove_group_means
    from airflow_kmeans.group_means.tracking import track_group_means as track_group_means
    from airflow_kmeans.model.explanation.rules import Rule as Rule
    from airflow_kmeans.model.model import Model as Model
    from airflow_kmeans.operators.events import model_asset as model_asset
    from airflow_kmeans.operators.export import KMeansExportOperator as KMeansExportOperator
    from airflow_kmeans.operators.group_means import KMeansGroupMeansOperator as KMeansGroupMeansOperator
    from airflow_kmeans.operators.index import KMeansIndexOperator as KMeansIndexOperator
    from airflow_kmeans.operators.predict import KMeansPredictOperator as KMeansPredictOperator
    from airflow_kmeans.operators.prune import KMeansPruneOperator as KMeansPruneOperator
    from airflow_kmeans.operators.publishing import KMeansAnnounceOperator as KMeansAnnounceOperator
    from airflow_kmeans.operators.publishing import KMeansPublishVersionOperator as KMeansPublishVersionOperator
    from airflow_kmeans.operators.publishing import KMeansRollBackOperator as KMeansRollBackOperator
    from airflow_kmeans.per_group import KMeansPerGroupTaskGroup as KMeansPerGroupTaskGroup
    from airflow_kmeans.pipeline.fit import fit as fit
    from airflow_kmeans.pipeline.groups import GroupsError as GroupsError
    from airflow_kmeans.pipeline.groups import fit_groups as fit_groups
    from airflow_kmeans.predictions.predict import predict as predict
    from airflow_kmeans.registry.registry import Registry as Registry
    from airflow_kmeans.report.page import save_report as save_report
    from airflow_kmeans.sensors.fresh_rows import KMeansFreshRowsSensor as KMeansFreshRowsSensor
    from airflow_kmeans.spec import CustomDistance as CustomDistance
    from airflow_kmeans.spec import Execution as Execution
    from airflow_kmeans.spec import Feature as Feature
    from airflow_kmeans.spec import GeoPoint as GeoPoint
    from airflow_kmeans.spec import KMeansSpec as KMeansSpec
    from airflow_kmeans.spec import Outliers as Outliers
    from airflow_kmeans.spec import Profile as Profile
    from airflow_kmeans.spec import Query as Query
    from airflow_kmeans.spec import Refresh as Refresh
    from airflow_kmeans.spec import StartRows as StartRows
    from airflow_kmeans.spec import Window as Window
    from airflow_kmeans.task_group import KMeansTaskGroup as KMeansTaskGroup
    from airflow_kmeans.vector_search.build import build_index as build_index
    from airflow_kmeans.vector_search.build import remove_index as remove_index
    from airflow_kmeans.vector_search.duplicates import find_duplicates as find_duplicates
    from airflow_kmeans.vector_search.search import search as search

# Loaded on first use, so that `fit` needs no Airflow and parsing a DAG needs no NumPy.
_MODULES = {
    "CustomDistance": "spec",
    "Execution": "spec",
    "Feature": "spec",
    "GeoPoint": "spec",
    "GroupsError": "pipeline.groups",
    "KMeansAnnounceOperator": "operators.publishing",
    "KMeansError": "errors",
    "KMeansExportOperator": "operators.export",
    "KMeansFreshRowsSensor": "sensors.fresh_rows",
    "KMeansGroupMeansOperator": "operators.group_means",
    "KMeansIndexOperator": "operators.index",
    "KMeansPerGroupTaskGroup": "per_group",
    "KMeansPredictOperator": "operators.predict",
    "KMeansPruneOperator": "operators.prune",
    "KMeansPublishVersionOperator": "operators.publishing",
    "KMeansRollBackOperator": "operators.publishing",
    "KMeansSpec": "spec",
    "KMeansTaskGroup": "task_group",
    "Model": "model.model",
    "Outliers": "spec",
    "Profile": "spec",
    "Query": "spec",
    "Refresh": "spec",
    "Registry": "registry.registry",
    "Rule": "model.explanation.rules",
    "StartRows": "spec",
    "Window": "spec",
    "build_index": "vector_search.build",
    "find_duplicates": "vector_search.duplicates",
    "fit": "pipeline.fit",
    "fit_groups": "pipeline.groups",
    "load_model": "exports.json_file",
    "model_asset": "operators.events",
    "predict": "predictions.predict",
    "remove_group_means": "group_means.tracking",
    "remove_index": "vector_search.build",
    "save_report": "report.page",
    "search": "vector_search.search",
    "track_group_means": "group_means.tracking",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
