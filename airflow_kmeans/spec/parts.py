"""The smaller settings objects that a `KMeansSpec` is made of."""

import re
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from airflow_kmeans.spec.base import MAX_CATEGORIES, Positive, Settings, Text


class Query(Settings):
    """
    A SELECT query as the source. A run evaluates it once.

    :param sql: The query. A task renders it as a template.
    :raises KMeansError: If `sql` is empty.
    """

    sql: Text = Field(description="A SELECT query whose result is clustered. A task renders it as a template.")

    @field_validator("sql")
    @classmethod
    def _strip_semicolon(cls, sql: str) -> str:
        return sql.strip().rstrip(";")

    def __str__(self) -> str:
        """Return the name of this source in messages."""
        return "the query"


class Feature(Settings):
    """
    A feature with its encoding options.

    :param column: A column name. Exactly one of `column` and `expression` is required.
    :param expression: A SQL expression over the source's columns.
    :param name: The name in results. By default the column or the expression.
    :param weight: The factor for the scaled values.
    :param log: Apply a signed logarithm. By default only to a long-tailed feature.
    :param cycle: Encode on a circle: "day", "week" or "year" for a time, or the period of a number.
    :param category: One-hot encode the values, whatever their type.
    :param max_categories: The number of categories to keep. The others are pooled.
    :raises KMeansError: If a value is invalid, or more than one of `log`, `cycle` and `category` is set.
    """

    column: Text | None = Field(None, description="A column's name.")
    expression: Text | None = Field(None, description="A SQL expression over the source's columns.")
    name: Text | None = Field(None, description="What results call it. By default the column or the expression.")
    weight: Positive = Field(1, description="Multiplies the scaled values.")
    log: bool | None = Field(
        None, description="Cluster sign(x) * log(1 + |x| / scale). By default, only for a long tail."
    )
    cycle: Literal["day", "week", "year"] | Positive | None = Field(
        None, description="Put the values on a circle: a day, week or year for times, or the period of a number."
    )
    category: bool = Field(False, description="One-hot encode it, whatever its type.")
    max_categories: int = Field(20, ge=1, le=MAX_CATEGORIES, description="Values beyond these are pooled.")

    @model_validator(mode="after")
    def _check_exclusive_settings(self) -> Self:
        if (self.column is None) == (self.expression is None):
            raise ValueError(f"give either column or expression (got {self.column!r} and {self.expression!r})")
        if bool(self.log) + self.category + (self.cycle is not None) > 1:
            raise ValueError(f"choose one of log, cycle and category for {self.label!r}")
        return self

    @property
    def label(self) -> str:
        """The feature's name in results: `name`, or else the column or the expression."""
        return self.name or self.column or str(self.expression)

    @property
    def columns(self) -> tuple[str, ...]:
        """The source columns that the feature names. An expression names none."""
        return (self.column,) if self.column else ()


class GeoPoint(Feature):
    """
    A position on the globe, from two numeric columns in degrees. A value out of range counts as missing.

    As the only feature of k-means, it gives great-circle distances in kilometres. Beside other features, it is scaled
    equally in all directions, and counts as much as one scaled number. Centroids are always in degrees.

    :param longitude: The column of longitudes, from -180 to 180 or from 0 to 360.
    :param latitude: The column of latitudes, from -90 to 90.
    :param name: The name in results. By default both column names.
    :param weight: The factor for the scaled position. It has no effect without other features.
    :raises KMeansError: If a value is invalid, or `longitude` and `latitude` are the same column.
    """

    longitude: Text = Field(description="The column of longitudes, in degrees.")
    latitude: Text = Field(description="The column of latitudes, in degrees.")

    # The settings of `Feature` that do not apply. As class variables they are not fields, so they cannot be set.
    if not TYPE_CHECKING:
        column: ClassVar[None] = None
        expression: ClassVar[None] = None
        log: ClassVar[bool] = False
        cycle: ClassVar[None] = None
        category: ClassVar[bool] = False
        max_categories: ClassVar[int] = 0

    @model_validator(mode="after")
    def _check_exclusive_settings(self) -> Self:
        if self.longitude == self.latitude:
            raise ValueError(f"longitude and latitude must be two columns, but both are {self.longitude!r}")
        return self

    @property
    def label(self) -> str:
        """The feature's name in results: `name`, or else both column names."""
        return self.name or ", ".join(self.columns)

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns `longitude` and `latitude`."""
        return self.longitude, self.latitude


def _get_feature_tag(value: Any) -> str:
    has_coordinates = isinstance(value, dict) and ("longitude" in value or "latitude" in value)
    return "GeoPoint" if has_coordinates or isinstance(value, GeoPoint) else "Feature"


#: A feature of either class, as an object or as its JSON form.
FeatureSetting = Annotated[
    Annotated[Feature, Tag("Feature")] | Annotated[GeoPoint, Tag("GeoPoint")], Discriminator(_get_feature_tag)
]


class CustomDistance(Settings):
    """
    A user-defined distance. Centroids are still means, so convergence is not guaranteed.

    :param sql: A function name, or an expression over the arrays `{point}` and `{centroid}`.
    :raises KMeansError: If an expression lacks either placeholder.
    """

    sql: Text = Field(description="A function's name, or an expression over the arrays {point} and {centroid}.")

    @field_validator("sql")
    @classmethod
    def _check_placeholders(cls, sql: str) -> str:
        if sql.isidentifier():
            return sql + "({point}, {centroid})"
        if "{point}" not in sql or "{centroid}" not in sql:
            raise ValueError(
                f"give a function's name, or an expression with both {{point}} and {{centroid}}, not {sql!r}"
            )
        return sql


class StartRows(Settings):
    """
    Initial centroids from the source: one for each distinct point among the matching rows.

    :param where: A SQL condition over the source's columns.
    :raises KMeansError: If `where` is empty.
    """

    where: Text = Field(description="A SQL condition over the source's columns.")


class StartFrame(Settings):
    """Initial centroids as `rows` with named `columns`. Columns that are not dimensions are ignored."""

    columns: tuple[str, ...]
    rows: tuple[tuple[float, ...], ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_row_lengths(self) -> Self:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError("each row needs a number for each column")
        return self


class Outliers(Settings):
    """
    The treatment of extreme values of numeric features.

    :param action: Keep them, clip them, or drop their rows.
    :param quantile: The central range is from this quantile to 1 minus it.
    :param margin: A value is extreme if it is this many widths of the central range outside it.
    :raises KMeansError: If a value is out of range.
    """

    action: Literal["keep", "clip", "drop"] = Field("keep", description="Keep extreme values, clip them, or drop rows.")
    quantile: float = Field(0.025, gt=0, lt=0.5, description="The bulk lies between this quantile and 1 minus it.")
    margin: float = Field(1, ge=0, description="A value is extreme this many widths of the bulk beyond it.")


class Window(Settings):
    """
    A half-open time window that ends at the run's time.

    :param column: The Date or DateTime column to filter.
    :param lookback: The length, as a `timedelta` or text such as "30 days". By default the run's data interval.
    :raises KMeansError: If `lookback` is not a duration.
    """

    column: Text = Field(description="The Date or DateTime column that places a row in time.")
    lookback: str | None = Field(
        None, description="The period's length, such as '30 days' or '1 month'. By default the run's data interval."
    )

    @field_validator("lookback", mode="before")
    @classmethod
    def _parse_lookback(cls, lookback: Any) -> Any:
        if isinstance(lookback, timedelta):
            if months := 12 * getattr(lookback, "years", 0) + getattr(lookback, "months", 0):
                raise ValueError(f"write months as text, such as '{months} months'")
            seconds = int(lookback.total_seconds())
            lookback = f"{seconds} seconds" if seconds % 86400 else f"{seconds // 86400} days"
        if lookback is not None and not re.fullmatch(
            r"[1-9]\d* (second|minute|hour|day|week|month|year)s?", str(lookback)
        ):
            raise ValueError(f"{lookback!r} is not a length such as '36 hours', '30 days' or '1 month'")
        return lookback


class Refresh(Settings):
    """
    How a run relates to the published version of the same name.

    :param warm_start: Start from the published centroids, unless a cold start is better.
    :param min_improvement: Keep the published clusters unless a refit lowers their cost on the new rows by this share.
        0 refits in every run.
    :param publish: The publish policy.
    :param on_rejection: Whether a DAG run and the command fail if a version is kept back for broken data or a limit.
    :param max_shift: Do not publish if a centroid moved further than this, in scaled units.
    :param max_moved_share: Do not publish if a larger share of the ids or rows changes cluster. By default the limit
        follows recent publishes.
    :param min_cluster_share: Do not publish if a cluster has a smaller share of the rows.
    :raises KMeansError: If a value is out of range.
    """

    warm_start: bool = Field(True, description="Start from the published centroids unless a fresh start is better.")
    min_improvement: float = Field(
        0.02, ge=0, lt=1, description="Keep the published clusters unless a refit lowers their cost by this share."
    )
    on_rejection: Literal["fail", "warn"] = Field(
        "fail", description="Whether a run fails if its version is kept back for broken data or a limit."
    )
    publish: Literal["if_no_worse", "always", "never"] = Field(
        "if_no_worse", description="When the new version becomes the published one."
    )
    max_shift: Positive | None = Field(
        None, description="Keep the published version if a centroid moved further than this, in scaled units."
    )
    max_moved_share: float | None = Field(
        None, ge=0, le=1, description="Keep the published version if a larger share of the rows changes cluster."
    )
    min_cluster_share: float | None = Field(
        None, gt=0, lt=1, description="Do not publish a version with a cluster below this share of the rows."
    )


class Execution(Settings):
    """
    The read mode and the limits of the queries.

    :param read: Copy the required columns to a scratch table ("snapshot"), or scan the source ("in_place").
    :param final: Exclude superseded rows of Replacing and Collapsing tables.
    :param max_memory_usage: The memory limit in bytes, for one query on one server.
    :param max_threads: The thread limit for one query on one server.
    :param max_execution_time: The timeout of one query, in seconds.
    :raises KMeansError: If a value is out of range.
    """

    read: Literal["auto", "snapshot", "in_place"] = Field(
        "auto", description="Copy the needed columns to a scratch table first, or read the source at every pass."
    )
    final: bool = Field(True, description="Leave out superseded rows of Replacing and Collapsing tables.")
    max_memory_usage: int | None = Field(None, gt=0, description="Bytes of memory for one query on one server.")
    max_threads: int | None = Field(None, gt=0, description="Threads for one query on one server.")
    max_execution_time: Positive | None = Field(None, description="Seconds for one query.")


class Profile(Settings):
    """
    Columns that the report shows in addition to the features.

    :param columns: The columns to summarize for each cluster.
    :param longitude: The longitude column, for a map.
    :param latitude: The latitude column, for a map.
    :param show_rows: Store and show each cluster's typical rows and texts, with their ids.
    :raises KMeansError: If only one of `longitude` and `latitude` is set.
    """

    columns: tuple[Text, ...] = Field((), description="More columns to describe each cluster by.")
    longitude: Text | None = Field(None, description="The column of longitudes, for a map.")
    latitude: Text | None = Field(None, description="The column of latitudes, for a map.")
    show_rows: bool = Field(
        False, description="Store and show each cluster's typical rows and texts, with their ids, in the report."
    )

    @model_validator(mode="after")
    def _check_coordinates(self) -> Self:
        if (self.longitude is None) != (self.latitude is None):
            raise ValueError(f"give both longitude and latitude (got {self.longitude!r} and {self.latitude!r})")
        return self
