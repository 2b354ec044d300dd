import numpy as np
import pytest
from sklearn.datasets import load_digits

from airflow_kmeans import Feature, Profile, Registry
from airflow_kmeans.report.cards import Cards
from tests.support.figures import build_cards, measure_report_data


def create_trips_table(workspace, columns, rows=200):
    """Create a table in which the last tenth of the rows have `far` set."""
    workspace.execute_statements(
        f"CREATE TABLE data ENGINE = MergeTree ORDER BY tuple() AS SELECT number >= {rows * 0.9} AS far, "
        f"if(far, 40, 2) + number % 2 AS km, {columns} FROM numbers({rows})"
    )


def test_clusters_are_described_by_features_and_by_extra_columns_with_gaps(workspace):
    create_trips_table(
        workspace,
        "toDateTime(if(far, 2, 14) * 3600, 'UTC') AS at, if(far, 'JFK', 'town') AS zone, "
        "if(number % 2, NULL, if(far, 9, 1)) AS tip, toString(number) AS title",
    )
    features = [Feature(column="km", log=True), Feature(column="at", cycle="day")]
    far = build_cards(
        workspace, workspace.fit_model(features, k=2, profile=Profile(columns=["zone", "tip", "title"], show_rows=True))
    )[-1]

    assert far.description == "at at night, around 02:00; very high tip and km; only zone = JFK"
    zone, tip = far.extras
    assert zone.shares == [("JFK", 1, 0.1)]
    assert (tip.cluster_averages, tip.overall_averages) == (("9", "9"), ("1.8", "1"))
    assert [(trait.log, trait.cluster_averages) for trait in far.features] == [
        (True, ("40.5", "40.5")),
        (False, ("02:00",)),
    ]
    assert int(far.typical[0][2]) >= 180


def test_codes_get_shares_and_quantities_keep_their_mean(workspace):
    codes = {
        "postcode": "if(far, '02139', '10001')",
        "zip": "if(far, 2139, 10001 + number % 50)",
        "area": "if(far, 2139, 60601 + 7 * (number % 50))",
        "RatecodeID": "if(far, 5, 1 + number % 3)",
        "mode": "if(far, 5, 1 + number % 3)",
    }
    quantities = {
        "passenger_count": "1 + number % 3",
        "orders": "number % 4",
        "price": "if(far, 500, 100)",
        "visits_per_store": "number % 3",
        "hour": "number % 24",
        "turnover": "30000 + 7 * number",
        "km_driven": "17 + 50 * (number % 90)",
    }
    create_trips_table(
        workspace, ", ".join(f"{value} AS {name}" for name, value in (codes | quantities).items()), rows=2000
    )
    model = workspace.fit_model(["km"], k=2, profile=Profile(columns=[*codes, *quantities]))
    traits = {
        trait.label: trait
        for trait in Cards(model, measure_report_data(workspace, model)).extras.build_cluster_traits(1, max_count=20)
    }

    assert [traits[name].shares for name in codes] == [[(code, 1, 0.1)] for code in ("02139", "2139", "2139", "5", "5")]
    assert [name for name, trait in traits.items() if trait.cluster_averages] == list(quantities)
    assert traits["orders"].cluster_averages[0] == "1.5"


@pytest.mark.parametrize(("minute", "phrase"), [(670, "in the morning, around 11:10"), (720, "in the afternoon")])
def test_the_afternoon_begins_at_noon(workspace, minute, phrase):
    create_trips_table(workspace, f"toDateTime(if(far, {minute} * 60, 0), 'UTC') AS pickup")
    assert (
        phrase
        in build_cards(workspace, workspace.fit_model([Feature(column="pickup", cycle="day")], k=2))[-1].description
    )


def test_a_rare_value_is_not_in_the_description_and_numbers_are_rounded(workspace):
    create_trips_table(
        workspace, "if(far AND number % 10 < 3, 'rare', 'usual') AS kind, 0.57 * 100 + number % 2 * 1e-9 AS x"
    )
    far = build_cards(
        workspace, workspace.fit_model(["km"], k=2, profile=Profile(columns=["kind", "x"], show_rows=True))
    )[-1]
    assert "rare" not in far.description
    assert far.extras[0].shares == [("usual", 0.7, 0.97), ("rare", 0.3, 0.03)]
    assert {row[1] for row in far.typical} == {"57"}


@pytest.mark.parametrize("packed", [False, True])
def test_each_of_many_clusters_has_a_description_of_its_own(workspace, packed):
    model = workspace.fit_model(
        workspace.create_points_table(load_digits().data[:600], packed=packed), k=40, n_init=1, scaling="none"
    )
    assert len({card.description for card in build_cards(workspace, model)}) == 40


def test_a_warning_about_a_cluster_shows_its_current_name(workspace, write_report_file):
    random = np.random.default_rng(0)
    features = workspace.create_points_table(np.r_[random.normal(0, 1, 2000), [9999] * 10])
    (warning,) = workspace.fit_model(features, k=2).warnings
    Registry(workspace.client).name_clusters("model", {0: "Regular", 1: "Placeholders"})
    html = write_report_file().read_text()
    assert warning.startswith("Cluster 1 holds only 10 rows")
    assert "Cluster 1 holds only 10 rows" in html
    assert "Cluster 1 is named “Placeholders”." in html
    assert "Cluster 0 is named" not in html


def test_a_cycle_is_one_row_of_the_heat_map_in_which_later_is_high(workspace):
    workspace.create_points_table([21, 23, 1, 3])
    (row,) = Cards(
        workspace.fit_model([Feature(column="x0", cycle=24)], init=[[1, -1], [1, 1]]), None
    ).select_contrasts(30, 0)
    assert (row.label, row.format_value(0), row.format_value(1), np.sign(row.scores).tolist()) == (
        "x0",
        "22",
        "2",
        [-1, 1],
    )
