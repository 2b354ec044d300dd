"""`KMeansSpec`, which holds all the settings of a model."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from numbers import Number
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, ValidationInfo, field_validator, model_validator

from airflow_kmeans.spec.base import MAX_CANDIDATES, MAX_K, Positive, Settings, Text
from airflow_kmeans.spec.parts import (
    CustomDistance,
    Execution,
    Feature,
    FeatureSetting,
    GeoPoint,
    Outliers,
    Profile,
    Query,
    Refresh,
    StartFrame,
    StartRows,
    Window,
)

DEFAULT_KS = tuple(range(2, 11))
# The worker holds the cost of each sampled point at every centroid.
_MAX_K_WITH_SIZE_LIMITS = 256


def _get_union_tag(value: Any) -> str:
    """Return the tag of the union member for `value`, so that a validation error names only that member."""
    if isinstance(value, StartFrame) or (isinstance(value, dict) and "rows" in value):
        return "frame"
    if isinstance(value, str):
        return "name"
    return "object" if isinstance(value, dict | Settings) else "numbers"


def _convert_to_nested_lists(centroids: Any) -> Any:
    rows = centroids if isinstance(centroids, Iterable) else [centroids]
    return [list(row) if isinstance(row, Iterable) and not isinstance(row, str) else [row] for row in rows]


Init = Annotated[
    Annotated[Literal["auto", "kmeans++", "random"], Tag("name")]
    | Annotated[StartRows, Tag("object")]
    | Annotated[StartFrame, Tag("frame")]
    | Annotated[tuple[tuple[float, ...], ...], BeforeValidator(_convert_to_nested_lists), Tag("numbers")],
    Discriminator(_get_union_tag),
]
SourceSetting = Annotated[Annotated[Text, Tag("name")] | Annotated[Query, Tag("object")], Discriminator(_get_union_tag)]
DistanceSetting = Annotated[
    Annotated[Literal["euclidean", "cosine", "manhattan"], Tag("name")] | Annotated[CustomDistance, Tag("object")],
    Discriminator(_get_union_tag),
]


class KMeansSpec(Settings):
    """
    The settings of a model, for the task groups, `fit` and the command.

    :param name: The model's name. Each run adds a version.
    :param source: A table or view, as `table` or `database.table`, or a `Query`.
    :param features: Column names, or `Feature` and `GeoPoint` objects.
    :param k: One K, an iterable of candidates, or text such as "2..12".
    :param where: A SQL condition that filters the rows.
    :param id_column: The row key. If set, the run writes a labels table.
    :param weight: The column of row weights.
    :param scaling: By default "standard", but "none" for an Array and under the cosine distance.
    :param missing: Skip a row with NULL, NaN or infinity, or fill in the feature's median.
    :param outliers: An `Outliers` object, or its action.
    :param algorithm: k-means, a Gaussian mixture, k-prototypes or Ward's hierarchy.
    :param covariance: The covariance type of a Gaussian mixture. By default "full".
    :param distance: A distance name or a `CustomDistance`.
    :param size_min: The minimum row count of each k-means cluster, or its minimum weight if `weight` is set. Below 1 it
        is a fraction of the total.
    :param size_max: The maximum, in the same units.
    :param init: A seeding method, `StartRows`, or centroids as a matrix or a data frame.
    :param n_init: The number of initializations for each K. The default depends on `init`.
    :param moved_threshold: Stop when fewer rows change cluster. Below 1 it is a share of the rows.
    :param max_iterations: The maximum number of iterations for each K.
    :param choose_k: The rule that selects K.
    :param tiers: Number the clusters in ascending order of this feature, or of the distance from "origin".
    :param outlier_share: The share of the rows that `kmeans_outlier` flags.
    :param seed: The random seed.
    :param database: The database for the results. By default the connection's.
    :param window: The time window of the rows.
    :param refresh: The warm start and the publish policy.
    :param execution: The read mode and the query limits.
    :param profile: Additional columns for the report.
    :raises KMeansError: If a setting is invalid, or conflicts with another.
    """

    name: Text = Field(max_length=200, description="The model's name. Each run adds a version of it.")
    source: SourceSetting = Field(description="A table, view or Distributed table, as table or database.table.")
    features: tuple[FeatureSetting, ...] = Field(min_length=1, description="The columns to cluster by.")
    k: tuple[int, ...] = Field(DEFAULT_KS, description="One K, or several to search, such as 5 or 2..12.")
    where: Text | None = Field(None, description="A SQL condition that rows must meet.")
    id_column: Text | None = Field(None, description="A row's key. With it, the run writes a labels table.")
    weight: Text | None = Field(None, description="A column of row weights.")
    scaling: Literal["standard", "minmax", "robust", "none"] | None = Field(
        None, description="By default standard, but none for an Array and under the cosine distance."
    )
    missing: Literal["skip", "fill"] = Field(
        "skip", description="Skip a row with NULL, NaN or infinity, or fill in the feature's median."
    )
    outliers: Outliers = Field(default_factory=Outliers)
    algorithm: Literal["kmeans", "gaussian", "prototypes", "ward"] = Field(
        "kmeans", description="k-means, a Gaussian mixture, k-prototypes (for categories) or Ward's hierarchy."
    )
    covariance: Literal["full", "diagonal", "tied", "spherical"] | None = Field(
        None, description="The shape of a Gaussian mixture's clusters. By default full."
    )
    distance: DistanceSetting = Field("euclidean", description="How far a row is from a centroid.")
    size_min: Positive | None = Field(
        None, description="The minimum rows, or weight, of each cluster. Below 1 it is a fraction of the total."
    )
    size_max: Positive | None = Field(
        None, description="The maximum rows, or weight, of each cluster. Below 1 it is a fraction of the total."
    )
    init: Init = Field("auto", description="How the first centroids are chosen.")
    n_init: int | None = Field(None, ge=1, le=1000, description="Starts tried for each K. By default chosen by init.")
    moved_threshold: Positive | None = Field(
        None,
        description="Stop once fewer rows than this change cluster. Below 1 it is a share of the rows. "
        "By default the steps stop once one no longer lowers the SSE measurably.",
    )
    max_iterations: int = Field(300, ge=1, le=100_000, description="The maximum number of iterations for each K.")
    choose_k: Literal["auto", "elbow", "calinski_harabasz", "silhouette", "bic"] = Field(
        "auto", description="The rule that picks K. bic is for Gaussian mixtures."
    )
    tiers: Text | None = Field(
        None, description="Number the clusters in rising order of this feature, or of the distance from 'origin'."
    )
    outlier_share: float = Field(0.01, gt=0, lt=1, description="The share of the rows that kmeans_outlier flags.")
    seed: int = Field(0, ge=0, lt=2**32, description="The same seed and rows give the same model.")
    database: Text | None = Field(None, description="The database for the results. By default the connection's.")
    file: Text | None = Field(None, description="Set by the command: the file whose rows the source holds for a while.")
    missing_text: tuple[str, ...] = Field((), description="Set by the command: what stood for a missing value there.")
    file_options: tuple[tuple[str, str | int], ...] = Field((), description="Set by the command: how it read the file.")
    template: Text | None = Field(None, description="Set by a task: the source and the filter before rendering.")
    window: Window | None = None
    refresh: Refresh = Field(default_factory=Refresh)
    execution: Execution = Field(default_factory=Execution)
    profile: Profile = Field(default_factory=Profile)

    @field_validator("features", mode="before")
    @classmethod
    def _parse_features(cls, features: Any) -> Any:
        if isinstance(features, set | frozenset):
            raise ValueError("give a list, because a set's order differs from one process to the next")
        is_collection = isinstance(features, Iterable) and not isinstance(features, str | dict | Feature)
        return [
            Feature(column=item) if isinstance(item, str) else item
            for item in (features if is_collection else [features])
        ]

    @field_validator("outliers", mode="before")
    @classmethod
    def _parse_outliers(cls, outliers: Any) -> Any:
        return Outliers(action=outliers) if isinstance(outliers, str) else outliers

    @field_validator("init", "n_init", mode="before")
    @classmethod
    def _translate_scikit_learn_values(cls, value: Any, field: ValidationInfo) -> Any:
        translations = {("init", "k-means++"): "kmeans++", ("n_init", "auto"): None}
        return translations.get((str(field.field_name), value), value) if isinstance(value, str) else value

    @field_validator("init", mode="before")
    @classmethod
    def _parse_data_frame(cls, init: Any) -> Any:
        if not hasattr(init, "columns") or isinstance(init, Settings):
            return init
        columns = init.to_pydict() if hasattr(init, "to_pydict") else {name: list(init[name]) for name in init.columns}
        numbers = {name: values for name, values in columns.items() if all(isinstance(item, Number) for item in values)}
        rows = tuple(zip(*numbers.values(), strict=True))
        has_names = all(isinstance(name, str) for name in numbers)
        return StartFrame(columns=tuple(numbers), rows=rows) if has_names else rows

    @field_validator("k", mode="before")
    @classmethod
    def _parse_k(cls, k: Any) -> Any:
        k = k.tolist() if hasattr(k, "tolist") else k
        if isinstance(k, str):
            if not re.fullmatch(r"\d+\.\.\d+|\s*-?\d+\s*(,\s*-?\d+\s*)*", k):
                raise ValueError(f"write one K, a list such as 3,5,8, or a range such as 2..12, not {k!r}")
            span = re.fullmatch(r"(\d+)\.\.(\d+)", k)
            k = range(int(span[1]), int(span[2]) + 1) if span else k.split(",")
        if not isinstance(k, Iterable):
            k = [k]
        ks = k if isinstance(k, range) else list(k)  # a huge range must not be materialized
        if not ks or ks[MAX_CANDIDATES:]:
            raise ValueError(f"give from 1 to {MAX_CANDIDATES} values of K")
        if any(isinstance(item, bool) for item in ks):
            raise ValueError(f"K must be a whole number, not {k!r}")
        return tuple(ks)

    @field_validator("k")
    @classmethod
    def _sort_k(cls, ks: tuple[int, ...]) -> tuple[int, ...]:
        for k in ks:
            if not 1 <= k <= MAX_K:
                raise ValueError(f"K must be from 1 to {MAX_K:,}, not {k}")
        return tuple(sorted(set(ks)))

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        labels = Counter(feature.label for feature in self.features)
        if repeated := [label for label, count in labels.items() if count > 1]:
            raise ValueError(f"the feature {repeated[0]!r} is given twice; remove one or give it another name")
        if self.distance != "euclidean" and any(isinstance(feature, GeoPoint) for feature in self.features):
            raise ValueError("distance cannot be set with a GeoPoint, which defines its own; leave it out")
        if self.tiers not in (None, "origin", *labels):
            raise ValueError(f"tiers must be 'origin' or one of the features ({', '.join(labels)}), not {self.tiers!r}")
        centroids = self.init.rows if isinstance(self.init, StartFrame) else self.init
        if isinstance(centroids, tuple):
            if len({len(centroid) for centroid in centroids}) != 1:
                raise ValueError("init needs one or more centroids, all of the same length")
            if not self.allows_start_of(len(centroids)):
                raise ValueError(f"init has {len(centroids)} centroids, so k must be {len(centroids)} or left out")
            object.__setattr__(self, "k", (len(centroids),))
        return self

    @model_validator(mode="after")
    def _check_algorithm_settings(self) -> Self:
        for setting, is_set, algorithms in (
            ("distance", self.distance != "euclidean", ["kmeans"]),
            ("size_min", self.size_min is not None, ["kmeans"]),
            ("size_max", self.size_max is not None, ["kmeans"]),
            ("covariance", self.covariance is not None, ["gaussian"]),
            ("choose_k='bic'", self.choose_k == "bic", ["gaussian"]),
            ("init as centroids", not isinstance(self.init, str | StartRows), ["kmeans", "gaussian"]),
            ("init", self.init != "auto", ["kmeans", "gaussian", "prototypes"]),
            ("moved_threshold", self.moved_threshold is not None, ["kmeans", "gaussian", "prototypes"]),
            ("n_init", self.n_init is not None, ["kmeans", "gaussian", "prototypes"]),
        ):
            if is_set and self.algorithm not in algorithms:
                raise ValueError(
                    f"{setting} does not apply to the algorithm {self.algorithm!r}; "
                    f"leave it out, or use the algorithm {' or '.join(map(repr, algorithms))}"
                )
        return self

    @model_validator(mode="after")
    def _check_size_limits(self) -> Self:
        if not self.has_size_limits:
            return self
        minimum, maximum = self.size_min, self.size_max
        if minimum and maximum and minimum > maximum and (minimum < 1) == (maximum < 1):
            raise ValueError(f"size_min={minimum:g} exceeds size_max={maximum:g}")
        if self.distance not in ("euclidean", "cosine"):
            raise ValueError("size_min and size_max need the distance 'euclidean' or 'cosine'")
        if self.moved_threshold is not None:
            raise ValueError("moved_threshold does not apply with size_min or size_max; leave it out")
        if max(self.k) > _MAX_K_WITH_SIZE_LIMITS:
            raise ValueError(
                f"with size_min or size_max, K must be at most {_MAX_K_WITH_SIZE_LIMITS}, not {max(self.k)}"
            )
        return self

    @property
    def has_size_limits(self) -> bool:
        """Whether `size_min` or `size_max` is set."""
        return self.size_min is not None or self.size_max is not None

    def render_templates(self, render: Callable[[str], str]) -> Self:
        """Return a copy with `render` applied to the templated settings: the query and the conditions."""
        rendered = self.replace(
            source=Query(sql=render(self.source.sql)) if isinstance(self.source, Query) else self.source,
            where=(self.where and render(self.where).strip()) or None,
            init=StartRows(where=render(self.init.where)) if isinstance(self.init, StartRows) else self.init,
        )
        return rendered if rendered.selection == self.selection else rendered.replace(template=self.selection)

    @property
    def selection(self) -> str:
        """The source and the filter before template rendering, which are the same in every run."""
        source = self.source.sql if isinstance(self.source, Query) else self.file or self.source
        return self.template or f"{source} WHERE {self.where or 1}"

    def allows_start_of(self, centroid_count: int) -> bool:
        """Return True if `k` is `centroid_count` or the default. A spec parsed from JSON has every field set."""
        return self.k in (DEFAULT_KS, (centroid_count,))

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the settings in `changes` replaced. Raise `KMeansError` if the result is invalid."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | changes)
