import json

from airflow_kmeans.group_means.migration import parse_definition

FORMAT_1_FIELDS = {
    "name": "m",
    "location": {"table": "`db`.`data`", "local": None, "cluster": None},
    "keys": {"customer": "Nullable(String)"},
    "encodings": [{"feature": {"column": "x"}, "kind": "number"}],
}


def test_format_1_is_incremental_and_its_sums_are_rebuilt_even_with_equal_key_types():
    old = parse_definition(json.dumps(FORMAT_1_FIELDS))
    current = parse_definition(json.dumps(FORMAT_1_FIELDS | {"incremental": True}))
    assert old.incremental
    assert not old.has_same_storage(current)
    assert current.has_same_storage(parse_definition(current.model_dump_json()))


def test_plain_means_of_format_2_stay_plain():
    assert not parse_definition(json.dumps(FORMAT_1_FIELDS | {"incremental": False})).incremental
