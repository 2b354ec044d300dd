"""The encoding of a longitude and a latitude."""

import math
from typing import Literal

import numpy as np

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings.base import BaseEncoding, cast_to_float
from airflow_kmeans.features.graph import Graph, Tensor
from airflow_kmeans.features.vector import Part
from airflow_kmeans.record import Floats
from airflow_kmeans.spec import GeoPoint, KMeansSpec

#: The Earth's mean radius.
EARTH_RADIUS_KM = 6371.0088
#: Longitudes are written from -180 to 180, or from 0 to 360.
MAX_LONGITUDE, MAX_LATITUDE = 360.0, 90.0
_RADIANS_PER_DEGREE = math.pi / 180


class Coordinates(BaseEncoding):
    """
    A position as three Cartesian coordinates in kilometres. A longitude or latitude out of range counts as missing.

    The Euclidean distance of two positions is their chord, which increases with their great-circle distance.
    """

    kind: Literal["coordinates"] = "coordinates"
    feature: GeoPoint

    @property
    def dimensions(self) -> list[str]:
        return [f"{self.label} ({axis})" for axis in "xyz"]

    @property
    def public_dimensions(self) -> list[str]:
        return list(self.feature.columns)

    def to_public_values(self, values: Floats) -> Floats:
        x, y, z = np.moveaxis(values, -1, 0)
        degrees: Floats = np.degrees(np.stack([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))], axis=-1))
        return degrees

    def from_public_values(self, values: Floats) -> Floats:
        if (np.abs(values) > (MAX_LONGITUDE, MAX_LATITUDE)).any():
            raise KMeansError(
                f"A value of {self.label!r} is out of range. Give the longitude and then the latitude, in degrees."
            )
        longitude, latitude = np.moveaxis(np.radians(values), -1, 0)
        axes = [np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)]
        positions: Floats = EARTH_RADIUS_KM * np.stack(axes, axis=-1)
        return positions

    def build_degrees_sql(self, column: str) -> tuple[str, str]:
        """Return SQL for the longitude and the latitude in the source value `column`, with NaN for NULL."""
        return cast_to_float(f"tupleElement({column}, 1)"), cast_to_float(f"tupleElement({column}, 2)")

    def build_parts(self, column: str) -> list[Part]:
        longitude, latitude = self.build_degrees_sql(column)
        is_in_range = f"abs({longitude}) <= {MAX_LONGITUDE} AND abs({latitude}) <= {MAX_LATITUDE}"
        radius = f"if({is_in_range}, {EARTH_RADIUS_KM!r}, nan)"
        longitude, latitude = (f"{degrees} * {_RADIANS_PER_DEGREE!r}" for degrees in (longitude, latitude))
        return [
            Part(f"({radius} * cos({latitude}) * cos({longitude}))"),
            Part(f"({radius} * cos({latitude}) * sin({longitude}))"),
            Part(f"({radius} * sin({latitude}))"),
        ]

    def build_graph(self, graph: Graph) -> Tensor:
        longitude, latitude = map(graph.read_scalar, self.feature.columns)
        is_in_range = (abs(longitude) <= MAX_LONGITUDE) & (abs(latitude) <= MAX_LATITUDE)
        radius = is_in_range.select(EARTH_RADIUS_KM, math.nan)
        longitude, latitude = longitude * _RADIANS_PER_DEGREE, latitude * _RADIANS_PER_DEGREE
        parallel_radius = radius * latitude.compute_cosine()
        x, y = parallel_radius * longitude.compute_cosine(), parallel_radius * longitude.apply("Sin")
        return graph.concatenate([x, y, radius * latitude.apply("Sin")])

    def describe(self, values: Floats) -> str:
        longitude, latitude = self.to_public_values(values).round(4)
        return (
            f"{abs(latitude):.4f}°{'S' if latitude < 0 else 'N'} {abs(longitude):.4f}°{'W' if longitude < 0 else 'E'}"
        )


def has_only_geo_point(spec: KMeansSpec) -> bool:
    """Return True if the only feature of `spec` is a `GeoPoint`, so that distances are in kilometres."""
    return len(spec.features) == 1 and isinstance(spec.features[0], GeoPoint)


def project_to_surface(positions: Floats) -> Floats:
    """Return the nearest point of the Earth's surface to each of `positions`. For the center, it is the North Pole."""
    positions = np.where(positions.any(axis=-1, keepdims=True), positions, (0, 0, 1))
    projected: Floats = EARTH_RADIUS_KM * positions / np.linalg.norm(positions, axis=-1, keepdims=True)
    return projected
