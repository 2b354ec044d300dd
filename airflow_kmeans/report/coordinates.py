"""Finds a model's coordinates, the frame of its map, and where each cluster lies within that frame."""

import re

import numpy as np
from numpy.typing import NDArray

from airflow_kmeans.features.encodings import Coordinates, Number
from airflow_kmeans.model.model import Model
from airflow_kmeans.record import Floats

_DIRECTIONS = ("east", "north-east", "north", "north-west", "west", "south-west", "south", "south-east")
# Distances from the center of the map's points, in units of their median distance from it.
_MIN_OFFSET, _MIN_FAR_OFFSET = 0.4, 3
_MAX_CENTRAL_RADIUS = 0.7
_LONGITUDE_NAME = re.compile(r"longitude|(?<![a-z])(long?|lng)(?![a-z])", re.IGNORECASE)
_LATITUDE_NAME = re.compile(r"latitude|(?<![a-z])lat(?![a-z])", re.IGNORECASE)


def list_geo_points(model: Model) -> list[Coordinates]:
    """Return the encoding of each `GeoPoint` among the features of `model`."""
    return [encoding for encoding in model.space.encodings if isinstance(encoding, Coordinates)]


def get_map_columns(model: Model) -> tuple[str, ...]:
    """Return the map's longitude and latitude column: the profile's, or else the first `GeoPoint`'s, if any."""
    profile = model.spec.profile
    if profile.longitude and profile.latitude:
        return profile.longitude, profile.latitude
    return next((encoding.feature.columns for encoding in list_geo_points(model)), ())


def find_mapped_geo_point(model: Model) -> Coordinates | None:
    """Return the encoding of the `GeoPoint` that the map of `model` shows, if there is one."""
    columns = get_map_columns(model)
    return next((encoding for encoding in list_geo_points(model) if encoding.feature.columns == columns), None)


def suggest_map_columns(model: Model) -> tuple[str, ...]:
    """Return two features whose names and centroids suggest a longitude and a latitude, if `model` has no map."""
    if get_map_columns(model):
        return ()
    centroid = model.space.to_source_units(model.scaled_centroids[model.weights.argmax()])
    magnitudes = {
        encoding.feature.column: abs(centroid[span.start])
        for encoding, span in model.space.iterate_spans()
        if isinstance(encoding, Number) and encoding.feature.column
    }

    def find_columns(pattern: re.Pattern[str], max_degrees: float) -> dict[str, str]:
        """Return the matching columns by the rest of their name, such as "pickup_"."""
        names = [name for name, magnitude in magnitudes.items() if pattern.search(name) and magnitude <= max_degrees]
        return {pattern.sub("", name): name for name in names}

    longitudes, latitudes = find_columns(_LONGITUDE_NAME, 360), find_columns(_LATITUDE_NAME, 90)
    return next(((name, latitudes[stem]) for stem, name in longitudes.items() if stem in latitudes), ())


def unwrap_longitudes(coordinates: Floats) -> Floats:
    """Return `coordinates` with longitudes from -180 to 180, or from 0 to 360 if the bulk spans the date line."""
    is_valid = _is_valid(coordinates)
    if not is_valid.any():
        return coordinates
    longitudes = coordinates[is_valid, 0]
    signed, positive = np.where(longitudes > 180, longitudes - 360, longitudes), longitudes % 360
    signed_extent, positive_extent = (np.ptp(np.quantile(values, [0.02, 0.98])) for values in (signed, positive))
    unwrapped = coordinates.copy()
    unwrapped[is_valid, 0] = positive if positive_extent < signed_extent / 2 else signed
    return unwrapped


def compute_map_bounds(coordinates: Floats) -> tuple[Floats, Floats]:
    """Return the minimum and maximum (longitude, latitude) of `coordinates`, ignoring outliers and invalid ones."""
    coordinates = coordinates[_is_valid(coordinates)]
    if not len(coordinates):
        return np.array([-180.0, -90.0]), np.array([180.0, 90.0])
    distances = np.abs(coordinates - np.median(coordinates, axis=0)).max(axis=1)
    inliers = coordinates[distances <= 4 * np.quantile(distances, 0.9, method="lower")]
    margin = 0.04 * np.ptp(inliers, axis=0).max() or 0.01
    return inliers.min(axis=0) - margin, inliers.max(axis=0) + margin


def describe_locations(coordinates: Floats, cluster_indices: NDArray[np.intp]) -> dict[int, tuple[float, str]]:
    """
    Return a score and a phrase such as "in the north-east" by cluster index, for the clusters with a notable location.

    It uses medians of the sampled `coordinates`, so that far and invalid rows do not shift the other clusters.
    """
    is_valid = _is_valid(coordinates)
    if not is_valid.any():
        return {}
    center = np.median(coordinates[is_valid], axis=0)
    offsets = (coordinates - center) * [np.cos(np.radians(center[1])), 1]
    distances = np.hypot(*offsets.T)
    scale = np.median(distances[is_valid]) or distances[is_valid].mean() or 1
    locations = {}
    for index in np.unique(cluster_indices).tolist():
        is_member = cluster_indices == index
        if is_valid[is_member].mean() < 0.5:
            locations[index] = np.inf, "without valid coordinates"
            continue
        east, north = np.median(offsets[is_member & is_valid], axis=0) / scale
        offset = float(np.hypot(east, north))
        direction = _DIRECTIONS[round(np.arctan2(north, east) / (np.pi / 4)) % len(_DIRECTIONS)]
        if offset >= _MIN_OFFSET:
            prefix = "far to the" if offset >= _MIN_FAR_OFFSET else "in the"
            locations[index] = offset, f"{prefix} {direction}"
        elif np.median(distances[is_member & is_valid]) < _MAX_CENTRAL_RADIUS * scale:
            locations[index] = _MIN_OFFSET, "in the centre"
    return locations


def _is_valid(coordinates: Floats) -> NDArray[np.bool_]:
    """Return the mask of the `coordinates` that are in range and are not the placeholder (0, 0)."""
    longitudes, latitudes = np.abs(coordinates).T
    is_valid: NDArray[np.bool_] = (longitudes <= 360) & (latitudes <= 90) & (longitudes + latitudes > 0)
    return is_valid
