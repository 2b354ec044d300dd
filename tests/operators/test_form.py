"""Parsing and validation of the trigger form's input."""

import pytest

from airflow_kmeans import KMeansError
from airflow_kmeans.form import form_params, spec_from_params


def submit_form(**values):
    defaults = {name: param.resolve() for name, param in form_params(source="data", features=["x"]).items()}
    return spec_from_params({"params": defaults | values})


def test_whitespace_around_every_text_field_is_ignored():
    values = {
        **{"name": "model", "source": "data", "where": "x > 0", "id_column": "id", "weight": "w", "tiers": "x"},
        **{"database": "results", "time_column": "day", "lookback": "3 days", "longitude": "lon", "latitude": "lat"},
        **{"distance": "cosine", "init": "random"},
    }
    free_text_fields = {
        name
        for name, param in form_params().items()
        if "string" in param.schema["type"] and "enum" not in param.schema and name != "query"
    }
    padded = dict.fromkeys(free_text_fields, " ") | {name: f" {value} \n" for name, value in values.items()}
    assert submit_form(**padded) == submit_form(**values)
    assert submit_form(**dict.fromkeys(free_text_fields - {"source"}, " ")) == submit_form()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"lookback": "3 days"}, "Fill in 'Time column' under 'Time window and publishing'."),
        ({"features": []}, "Fill in 'Features'."),
        ({"features": [" "]}, "Fill in 'Features'."),
        ({"time_column": "t", "lookback": "3"}, "'Lookback' under 'Time window and publishing': '3' is not a length"),
        ({"longitude": "x"}, "give both 'Longitude' and 'Latitude'"),
        ({"outlier_quantile": 0.7}, "'Outlier quantile' under 'Preparing the features': Input should be less than 0.5"),
        ({"max_threads": 0}, "'Max threads' under 'Storage and limits': Input should be greater than 0"),
        ({"name": "n" * 201}, "'Model name' under 'Name, rows and labels': String should have at most 200"),
        ({"k_max": 300}, "'Smallest K' and 'Largest K': give from 1 to 256 values"),
        ({"algorithm": "ward", "n_init": 2}, "'Starts for each K' does not apply to the algorithm 'ward'"),
        ({"features": ["n_init", "n_init"]}, "the feature 'n_init' is given twice"),
    ],
)
def test_an_error_names_the_field_by_its_label(values, expected):
    with pytest.raises(KMeansError) as raised:
        submit_form(**values)
    assert expected in str(raised.value)
    assert "KMeansSpec" not in str(raised.value)
