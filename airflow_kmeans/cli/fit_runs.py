"""Runs the command `fit` for one model or for a family, writes its files and prints its result."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_kmeans.cli.display import print_model
from airflow_kmeans.cli.group_display import print_fitted_groups
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.exports.formats import export_model
from airflow_kmeans.model.model import Model
from airflow_kmeans.period import Period
from airflow_kmeans.pipeline.fit import generate_run_group, run_pipeline
from airflow_kmeans.pipeline.groups import GroupsError, run_family
from airflow_kmeans.pipeline.state import FitRequest
from airflow_kmeans.predictions.targets import Target, build_family_models
from airflow_kmeans.registry.families import Family, GroupStatus, find_family
from airflow_kmeans.registry.store import Store
from airflow_kmeans.report.group_list import build_group_path
from airflow_kmeans.spec import KMeansSpec

if TYPE_CHECKING:
    from airflow_kmeans.files.loading import LoadedFile

_MAX_LISTED_REJECTIONS = 10


@dataclass(frozen=True)
class FitRun:
    """
    One call of the command. `labels`, `report` and `export` are the files to write.

    :param file: The source, if it is a file.
    :param progress: Closing it ends the progress display, which must precede the printed result.
    """

    store: Store
    spec: KMeansSpec
    period: Period | None
    data_date: datetime | None
    file: "LoadedFile | None"
    labels: Path | None
    report: Path | None
    export: Path | None
    as_json: bool
    progress: ExitStack

    def fit_model(self) -> None:
        """Fit one model. Raise `KMeansError` if it is rejected."""
        request = FitRequest(
            self.store, self.spec, self.period, generate_run_group(), self._warnings, data_date=self.data_date
        )
        model = run_pipeline(self.store, [request]).get_only()
        self._write_labels(model)
        self._write_report(model)
        if self.export and not model.is_rejected:
            export_model(model, self.export)
        self.progress.close()
        print_model(model, self.as_json, warnings_logged=True)
        self._check_no_rejections([model])

    def fit_family(self, by: Sequence[str]) -> None:
        """Fit a model for each group of the columns `by`. Then raise `KMeansError` if one failed or was rejected."""
        groups_error = None
        try:
            models = run_family(self.store, self.spec, by, self.period, self._warnings, self.data_date)
        except GroupsError as error:
            models, groups_error = error.models, error
        statuses = list(models.statuses.values())
        if self.labels and models:
            versions = {status.name: status.version for status in statuses if status.version}
            self._write_labels(build_family_models(self.store, self.spec, statuses, versions))
        if family := find_family(self.store, self.spec.name):
            self._write_report(family)
        if self.export:
            for key, model in models.items():
                if not model.is_rejected:
                    export_model(model, build_group_path(self.export, models.statuses[key]))
        self.progress.close()
        print_fitted_groups(by, models, groups_error.failures if groups_error else {}, self.as_json)
        if groups_error:
            raise groups_error
        self._check_no_rejections(statuses)

    @property
    def _warnings(self) -> Sequence[str]:
        return self.file.warnings if self.file else []

    def _write_labels(self, target: Target) -> None:
        if self.labels:
            from airflow_kmeans.files.labeling import write_labels  # it needs the extra [local]

            write_labels(self.store, target, self.file, self.labels)

    def _write_report(self, subject: Model | Family) -> None:
        if self.report:
            from airflow_kmeans.report.page import write_report

            write_report(self.store, subject, self.report)

    def _check_no_rejections(self, results: Sequence[Model | GroupStatus]) -> None:
        rejected = [f"version {result.version} of {result.name!r}" for result in results if result.is_rejected]
        if len(rejected) > _MAX_LISTED_REJECTIONS:
            rejected[_MAX_LISTED_REJECTIONS:] = [f"and {len(rejected) - _MAX_LISTED_REJECTIONS:,} more"]
        if rejected and self.spec.refresh.on_rejection == "fail":
            listed = ", ".join(rejected)
            raise KMeansError(f"Stored, but rejected: {listed}. With --on-rejection warn the exit code is 0.")
