import copy
import pickle
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

from airflow_kmeans import CustomDistance, Feature, KMeansError, KMeansSpec, Outliers, Query, StartRows, Window


def build_spec(**settings):
    return KMeansSpec(**{"name": "trips", "source": "taxi.trips", "features": ["x", "y"]} | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"init": pd.DataFrame({"y": [1, 2], "name": ["a", "b"], "x": [3.5, 4]})},
        {"source": Query(sql="SELECT 1 AS x, 2 AS y;"), "algorithm": "gaussian", "covariance": "tied"},
        {"features": ["x", Feature(expression="a + b", name="sum", weight=2, log=True), {"column": "t", "cycle": 24}]},
        {"features": [Feature(column="t", cycle="week"), Feature(column="c", category=True, max_categories=3)]},
        {"init": np.array([[0.1, 1e300], [2, 3]]), "distance": "manhattan", "outliers": "drop"},
        {"init": StartRows(where="id < 3"), "distance": CustomDistance(sql="L1Distance")},
        {"k": range(2, 9, 3), "outliers": Outliers(action="clip", margin=0), "moved_threshold": 10},
        {"window": Window(column="t", lookback=timedelta(hours=36)), "execution": {"read": "in_place"}},
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_spec_round_trips_through_serialization(settings):
    original = build_spec(**settings)
    copies = [
        KMeansSpec.model_validate_json(original.model_dump_json()),
        KMeansSpec(**original.model_dump()),
        pickle.loads(pickle.dumps(original)),
        copy.deepcopy(original),
    ]
    for restored in copies:
        assert restored == original
        assert restored.replace(seed=1) == original.replace(seed=1) != original


@pytest.mark.parametrize(
    ("k", "ks"),
    [
        (3, (3,)),
        (np.int64(3), (3,)),
        (np.array(3), (3,)),
        (range(2, 5), (2, 3, 4)),
        (np.arange(2, 5), (2, 3, 4)),
        ([5, 2, 5], (2, 5)),
        ("2..4", (2, 3, 4)),
        ("3, 5", (3, 5)),
    ],
)
def test_k_is_one_number_or_several(k, ks):
    assert build_spec(k=k).k == ks


def test_numpy_values_are_accepted():
    spec = build_spec(features=np.array(["x", "y"]), init=np.float32([[1, 2], [3, 4]]), seed=np.int64(4))
    assert spec == build_spec(init=[[1, 2], [3, 4]], k=2, seed=4)


def test_a_plain_string_is_one_columns_name():
    assert build_spec(features="a + b").features == (Feature(column="a + b"),)


def test_scikit_learn_values_are_accepted():
    assert build_spec(init="k-means++", n_init="auto") == build_spec(init="kmeans++")


def test_the_query_and_the_conditions_are_rendered():
    def build_spec_for_day(day):
        return build_spec(source=Query(sql=f"SELECT {day}"), where=f"d = {day}", init=StartRows(where=f"e = {day}"))

    rendered = build_spec_for_day("{{ ds }}").render_templates(lambda text: text.replace("{{ ds }}", "7"))
    assert rendered.replace(template=None) == build_spec_for_day(7) == build_spec_for_day(7).render_templates(str)
    assert rendered.selection == build_spec_for_day("{{ ds }}").selection != build_spec_for_day(7).selection


def test_a_frame_without_names_is_read_by_position():
    assert build_spec(init=pd.DataFrame([[1, 2], [3, 4], [5, 6]])) == build_spec(init=[[1, 2], [3, 4], [5, 6]])


def test_centroids_set_k():
    assert build_spec(init=[1, 2]).replace(init=[1, 2, 3]).k == (3,)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"k": 0}, "K must be from 1 to 4,096"),
        ({"k": 4097}, "K must be from 1 to 4,096"),
        ({"k": 2.5}, r"KMeansSpec\.k: .*integer"),
        ({"k": "2-6"}, "a range such as 2..12"),
        ({"k": True}, "whole number"),
        ({"k": range(5, 2)}, "from 1 to 256 values"),
        ({"k": f"1..{10**30}"}, "from 1 to 256 values"),
        ({"features": []}, r"KMeansSpec\.features"),
        ({"features": {"x", "y"}}, "give a list"),
        ({"features": ["x", "x"]}, "'x' is given twice"),
        ({"features": [""]}, "at least 1 character"),
        ({"features": [{"column": "x", "expression": "y"}]}, "either column or expression"),
        ({"features": [{"column": "x", "log": True, "cycle": 7}]}, "choose one of"),
        ({"features": [{"column": "x", "weight": 0}]}, "greater than 0"),
        ({"features": [{"column": "x", "max_categories": 257}]}, "256"),
        ({"scaling": "zscore"}, "'standard', 'minmax', 'robust' or 'none'"),
        ({"distance": "l2"}, "'euclidean', 'cosine' or 'manhattan'"),
        ({"distance": {"sql": "abs({point})"}}, "both {point} and {centroid}"),
        ({"outliers": "remove"}, "'keep', 'clip' or 'drop'"),
        ({"init": "best"}, r"'auto', 'kmeans\+\+' or 'random'"),
        ({"init": [[1, 2], [3]]}, "same length"),
        ({"init": []}, "one or more centroids"),
        ({"init": [[1, np.nan]]}, "finite"),
        ({"init": [[1, 2]], "k": 3}, "k must be 1 or left out"),
        ({"algorithm": "ward", "distance": "cosine"}, "distance does not apply to the algorithm 'ward'"),
        ({"algorithm": "ward", "n_init": 3}, "n_init does not apply"),
        ({"algorithm": "ward", "init": "random"}, "init does not apply"),
        ({"algorithm": "prototypes", "init": [[1, 2]]}, "init as centroids does not apply"),
        ({"covariance": "tied"}, "use the algorithm 'gaussian'"),
        ({"choose_k": "bic"}, "use the algorithm 'gaussian'"),
        ({"tiers": "z"}, r"one of the features \(x, y\)"),
        ({"n_clusters": 3}, "n_clusters is not a setting. The settings are name, source"),
        ({"window": {"column": "t", "lookback": "soon"}}, "not a length"),
    ],
)
def test_an_invalid_setting_is_rejected_with_the_valid_values(settings, message):
    with pytest.raises(KMeansError, match=message):
        build_spec(**settings)
