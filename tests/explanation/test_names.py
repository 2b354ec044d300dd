import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from airflow_kmeans import Feature
from airflow_kmeans.model.topic import Topic
from tests.model.builders import build_model, seeds


def test_a_cluster_without_a_name_gets_its_strongest_traits():
    model = build_model([[0, 0], [10, -1], [-10, 1]], columns=["spend", "recency"], names={2: "Lapsed"})
    assert model.suggested_names[0] == "near average"
    assert sorted(model.suggested_names[1].split(", ")) == ["high spend", "low recency"]
    assert list(model.suggested_names) == [0, 1]
    assert model.to_dict()["suggested_names"]["0"] == "near average"


@given(seeds, st.integers(2, 30), st.integers(1, 4))
def test_suggested_names_are_distinct_and_short(seed, k, width):
    model = build_model(np.random.default_rng(seed).permutation(k * width).reshape(k, width))
    assert len(set(model.suggested_names.values())) == k
    assert max(map(len, model.suggested_names.values())) <= 45


def test_a_topic_is_named_by_its_words():
    model = build_model([0, 1], topics={1: Topic(words=["oak", "pine", "elm", "ash"], texts=[])})
    assert model.suggested_names[1] == "oak, pine, elm"


def test_a_mean_below_that_of_all_rows_is_not_called_high(workspace):
    """The second cluster lies far above the mean of the logarithms."""
    points = np.repeat([1.0, 1000, 1e7], [700, 290, 10]) * np.random.default_rng(0).uniform(1, 1.1, 1000)
    workspace.create_points_table(points)
    model = workspace.fit_model([Feature(column="x0", log=True)], k=3)
    assert model.suggested_names == {0: "low x0", 1: "x0 near 1,050", 2: "very high x0"}


def test_categories_and_cycles_are_named_by_their_values(workspace):
    rows = ", ".join(["('web', '2024-01-01 08:00:00'), ('shop', '2024-01-01 20:00:00')"] * 5)
    workspace.create_table("channel String, seen DateTime", rows)
    for algorithm in ("kmeans", "prototypes"):
        model = workspace.fit_model(["channel", Feature(column="seen", cycle="day")], k=2, algorithm=algorithm)
        assert sorted(sorted(name.split(", ")) for name in model.suggested_names.values()) == [
            ["channel shop", "seen near 20:00"],
            ["channel web", "seen near 08:00"],
        ]
