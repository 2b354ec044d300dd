import pytest

from airflow_kmeans import Feature, KMeansError
from airflow_kmeans.errors import UnavailableError
from airflow_kmeans.pipeline import fit as fit_module


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"source": "dato"}, "no table or view 'dato'.*Did you mean 'data'"),
        ({"source": "nowhere.data"}, "no table or view 'nowhere.data'"),
        ({"source": "data; DROP TABLE data"}, "no table or view"),
        ({"features": ["Fare"]}, "no column 'Fare'. Did you mean 'fare'"),
        ({"features": ["fare + 1"]}, r"no column 'fare \+ 1'"),
        ({"features": ["tags"]}, r"'tags' has the type Map"),
        ({"features": [Feature(expression="nope(fare)")]}, "nope"),
        ({"weight": "tags"}, "weight column 'tags' has the type Map"),
        ({"weight": "debt"}, "'debt' is negative in 1 rows"),
        ({"id_column": "key"}, "no column 'key'"),
        ({"where": "fare >"}, "Syntax error"),
        ({"where": "tip > 0"}, "tip"),
        ({"where": "fare > 100"}, "has no rows where fare > 100"),
        ({"k": 0}, "K must be from 1 to 4,096, not 0"),
        ({"k": 2.5}, r"KMeansSpec\.k"),
        ({"k": 4}, "K=4 needs 4 distinct points"),
        ({"init": [[1, 2], [3, 4]]}, "2 numbers, but the features have 1"),
    ],
)
def test_bad_input_is_named_and_not_worth_a_retry(workspace, settings, message):
    workspace.create_table("fare Float64, debt Int8, tags Map(String, String)", "(1, 1, {}), (2, -1, {}), (3, 1, {})")
    with pytest.raises(KMeansError, match=message) as error:
        workspace.fit_model(**{"features": ["fare"], "k": 2} | settings)
    assert not isinstance(error.value, UnavailableError)
    assert not workspace.list_scratch_tables()
    assert workspace.query_column("SELECT count() FROM data") == [3]


def test_an_empty_table_is_named(workspace):
    workspace.create_table("x Float64", "")
    with pytest.raises(KMeansError, match="data has no rows"):
        workspace.fit_model(["x"])


def test_an_interrupted_run_leaves_no_scratch_table_and_no_model(workspace, monkeypatch):
    def interrupt(*_):
        assert workspace.list_scratch_tables()
        raise KeyboardInterrupt

    monkeypatch.setattr(fit_module, "select", interrupt)
    with pytest.raises(KeyboardInterrupt):
        workspace.fit_model(workspace.create_points_table([1, 2, 3]), k=2, execution={"read": "snapshot"})
    assert not workspace.list_scratch_tables()
    assert workspace.query_column("SELECT status FROM kmeans_runs FINAL") == ["failed"]
    assert workspace.query_column("SELECT count() FROM kmeans_models") == [0]
