"""The options that refine a feature, or add one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from airflow_kmeans.cli.options import build_option
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.flat import split_names


@dataclass(frozen=True)
class FeatureOptions:
    """The options that refine a feature."""

    category: Annotated[
        list[str] | None, build_option("A,B,...", "Features to one-hot encode, whatever their type.")
    ] = None
    log: Annotated[list[str] | None, build_option("A,B,...", "Features to cluster by their logarithm.")] = None
    no_log: Annotated[list[str] | None, build_option("A,B,...", "Features that get no automatic logarithm.")] = None
    cycle: Annotated[list[str] | None, build_option("A=PERIOD", "A feature on a circle: hour=24, or time=day.")] = None
    expression: Annotated[list[str] | None, build_option("NAME=SQL", "A feature that SQL computes.")] = None
    geo_point: Annotated[
        list[str] | None, build_option("[NAME=]LON,LAT", "A position on the globe, from two columns in degrees.")
    ] = None
    feature_weight: Annotated[list[str] | None, build_option("A=NUMBER", "Multiplies a scaled feature.")] = None

    def build_features(self, feature_names: list[str] | None) -> list[Any]:
        """
        Return the features of `feature_names`, the expressions, the positions, and any other column an option names.

        :raises KMeansError: If an option's value is not of the form that its help shows.
        """
        features = [{"column": item} if isinstance(item, str) else item for item in split_names(feature_names)]
        for pair in self.expression or ():
            name, sql = _split_pair("--expression", pair, "NAME=SQL", str.partition)
            features = [feature for feature in features if feature != {"column": name}]
            features.append({"name": name, "expression": sql})
        for text in self.geo_point or ():
            position = _parse_geo_point(text)
            features = [feature for feature in features if feature != {"column": position.get("name")}]
            features.append(position)

        def get_or_add_feature(name: str) -> Any:
            for feature in features:
                if isinstance(feature, dict) and (feature.get("name") or feature.get("column")) == name:
                    return feature
            features.append({"column": name})
            return features[-1]

        switches = [("category", True, self.category), ("log", True, self.log), ("log", False, self.no_log)]
        for key, is_enabled, names in switches:
            for name in split_names(names):
                get_or_add_feature(name)[key] = is_enabled
        for flag, key, pairs in (("--cycle", "cycle", self.cycle), ("--feature-weight", "weight", self.feature_weight)):
            for pair in pairs or ():
                name, value = _split_pair(flag, pair, "FEATURE=VALUE", str.rpartition)
                get_or_add_feature(name)[key] = value
        return features


def _parse_geo_point(text: str) -> dict[str, str]:
    """Return the settings of the `GeoPoint` in `text`, which has the form [NAME=]LONGITUDE,LATITUDE."""
    name, _, columns = map(str.strip, text.rpartition("="))
    names = split_names(columns)
    if len(names) != 2:
        raise KMeansError(f"--geo-point takes LONGITUDE,LATITUDE or NAME=LONGITUDE,LATITUDE, not {text!r}.")
    return {"longitude": names[0], "latitude": names[1], **({"name": name} if name else {})}


def _split_pair(flag: str, text: str, form: str, split: Callable[[str, str], tuple[str, str, str]]) -> tuple[str, str]:
    name, _, value = map(str.strip, split(text, "="))
    if not (name and value):
        raise KMeansError(f"{flag} takes {form}, not {text!r}.")
    return name, value
