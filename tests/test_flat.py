import pytest

from airflow_kmeans import CustomDistance, Feature, KMeansError, KMeansSpec, Outliers, StartRows, Window
from airflow_kmeans.flat import build_spec_from_flat, list_flat_settings

REQUIRED = {"name": "model", "source": "data", "features": "a"}


def test_every_setting_has_a_unique_name():
    settings = list(list_flat_settings())
    assert len({setting.name for setting in settings}) == len(settings)
    assert {setting.path[0] for setting in settings} == set(KMeansSpec.model_fields) - {
        "file",
        "file_options",
        "missing_text",
        "template",
    }


def test_the_listed_defaults_and_empty_values_change_nothing():
    defaults = {setting.name: setting.default for setting in list_flat_settings()}
    assert build_spec_from_flat(defaults | REQUIRED | {"where": "", "profile_columns": []}) == KMeansSpec(**REQUIRED)


@pytest.mark.parametrize(
    ("flat", "settings"),
    [
        ({"features": "a, b c,{x}"}, {"features": ["a", "b c", "{x}"]}),
        ({"features": ["a, b", "", " [1] price ", '["c, d"]']}, {"features": ["a", "b", "[1] price", "c, d"]}),
        ({"profile_columns": [" ", "a,b,"]}, {"profile": {"columns": ["a", "b"]}}),
        ({"features": '["a, b", {"column": "c", "log": true}]'}, {"features": ["a, b", Feature(column="c", log=True)]}),
        ({"features": '{"column": "c", "weight": 2}'}, {"features": [Feature(column="c", weight=2)]}),
        ({"init": "[[1], [-2.5]]"}, {"init": [[1], [-2.5]]}),
        ({"init": '{"where": "id < 3"}'}, {"init": StartRows(where="id < 3")}),
        ({"distance": '{"sql": "L1Distance"}'}, {"distance": CustomDistance(sql="L1Distance")}),
        ({"distance": "L1Distance({point}, {centroid})"}, {"distance": CustomDistance(sql="L1Distance")}),
        ({"outliers": "clip", "outlier_margin": "0"}, {"outliers": Outliers(action="clip", margin=0)}),
        ({"time_column": "t", "lookback": "3 days"}, {"window": Window(column="t", lookback="3 days")}),
    ],
)
def test_text_is_parsed_into_spec_objects(flat, settings):
    assert build_spec_from_flat(REQUIRED | flat) == KMeansSpec(**REQUIRED | settings)


def test_invalid_json_is_reported():
    with pytest.raises(KMeansError, match="starts like JSON"):
        build_spec_from_flat(REQUIRED | {"init": "[[1, 2]"})
