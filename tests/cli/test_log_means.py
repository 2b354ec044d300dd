import re

import numpy as np
import pytest

from airflow_kmeans import Feature, Registry
from tests.support.command import run_fit


def parse_number(text):
    return float(text.replace(",", ""))


def test_the_command_and_the_notebook_show_the_weighted_mean_of_a_logarithmic_feature(workspace):
    random = np.random.default_rng(0)
    values, weights = random.lognormal(3, 2, 300), random.uniform(1, 5, 300)
    workspace.create_points_table(values, weights=weights)
    output = run_fit(workspace, f"{workspace.database}.data", "--log", "x0", "--weight", "w", "--k", "3").out
    model = Registry(workspace.client).load("data")
    labels = np.array(workspace.predict_clusters(model))
    expected = pytest.approx(
        [np.average(values[labels == id_], weights=weights[labels == id_]) for id_ in range(3)], rel=1e-3
    )
    assert list(map(parse_number, re.findall(r"% +([\d.,]+) *\n", output))) == expected
    assert list(map(parse_number, re.findall(r"<td>([\d.,]+)</td></tr>", model._repr_html_()))) == expected


def test_the_mean_of_an_array_leaves_out_filled_values(workspace):
    workspace.create_table("v Array(Float64)", "([1, 2]), ([3, nan]), ([2, 4]), ([1000, 5000]), ([3000, 9000])")
    html = workspace.fit_model([Feature(column="v", log=True)], k=2, missing="fill")._repr_html_()
    assert re.findall(r"<td>(\[.*?\])</td>", html) == ["[2, 3]", "[2,000, 7,000]"]
