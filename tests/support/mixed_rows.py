"""Random rows with a column for each exportable encoding, as a table and as the inputs of an ONNX graph."""

import numpy as np

from airflow_kmeans import Feature, GeoPoint

_TIMESTAMP = "toFloat64({})"
_DATE = "toInt32({}) * 86400"
_ARRAY = "arrayResize(CAST({}, 'Array(Float64)'), 3, nan)"

#: Each column's SQL, in which `{u}` is uniform from 0 to 1, and the template for its ONNX input.
COLUMNS = {
    "amount": ("if({u} < 0.02, inf, {u} * 100 - 30)", "{}"),
    "tail": ("toDecimal64(exp({u} * 12) * if({u} < 0.2, -1, 1), 2)", "toFloat64({})"),
    "far": ("1e12 + {u} * 50", "{}"),
    "constant": ("7", "{}"),
    "flag": ("toBool({u} < 0.3)", "toFloat64({})"),
    "city": ("['', 'Köln', 'it''s', 'nan', 'Oslo', 'Lima'][toUInt8({u} * {u} * 6) + 1]", "{}"),
    "shop": ("concat('shop ', toString(toUInt8({u} * 30 * {range})))", "{}"),
    "code": ("toInt16({u} * 6 * {range}) - 2", "{}"),
    "rate": ("toFloat32(toUInt8({u} * 4 * {range}) / 10)", "{}"),
    "hour": ("{u} * 60 - 12", "{}"),
    "local": ("toDateTime64(-1e9 + {u} * 4e9, 3, 'America/New_York')", _TIMESTAMP),
    "moment": ("toDateTime(toUInt32({u} * 4e9), 'Australia/Lord_Howe')", _TIMESTAMP),
    "day": ("toDate32(toInt32({u} * 40000 - 10000))", _DATE),
    "lon": ("{u} * 400 * {range} - 200", "{}"),
    "lat": ("{u} * 184 - 92", "{}"),
}
CONTAINERS = {
    "vector": ("if({u} < 0.04, [], [toFloat32({u}), toFloat32({u} * 3), toFloat32({u})])", _ARRAY),
    "pair": ("({u}, toInt32({u} * 90))", "[{0}.1, {0}.2]"),
    "tags": (
        "arrayMap(i -> concat('tag ', toString(cityHash64(i, {u}) % (5 * {range}))), range(toUInt8({u} * 4)))",
        "arrayResize({}, 4, '')",
    ),
}
POSITION = GeoPoint(longitude="lon", latitude="lat")
FEATURES = [
    *(Feature(column=column) for column in ("amount", "far", "constant", "flag", "moment", "day", *CONTAINERS)),
    Feature(column="tail", log=True, weight=2),
    Feature(column="city", max_categories=4),
    Feature(column="shop", max_categories=26),
    Feature(column="code", category=True),
    Feature(column="rate", category=True),
    Feature(column="hour", cycle=24),
    *(Feature(column="local", cycle=cycle, name=f"local {cycle}") for cycle in ("day", "week", "year")),
    Feature(column="moment", cycle="day", name="time of day"),
    *(Feature(column="day", cycle=cycle, name=f"day of {cycle}") for cycle in ("week", "year")),
    POSITION,
]


def create_mixed_table(workspace, name, row_count, seed, value_range=1, features=FEATURES):
    """
    Create the table `name` with the columns of `features`, and 1% NULLs.

    A `value_range` above 1 adds categories and extreme values.
    """
    select_list = ["number AS id"]
    for column in dict.fromkeys(column for feature in features for column in feature.columns):
        template, _ = (COLUMNS | CONTAINERS)[column]
        pieces = template.replace("{range}", str(value_range)).split("{u}")
        value = pieces[0] + "".join(
            f"(cityHash64(number, '{column}', {seed}, {index}) / 2e19){piece}" for index, piece in enumerate(pieces[1:])
        )
        if column == "amount":
            value += f" * {value_range**3}"
        if column in COLUMNS:
            value = f"if(cityHash64('{column}', number, {seed}) % 100 = 0, NULL, {value})"
        select_list.append(f"{value} AS {column}")
    workspace.execute_statements(
        f"CREATE OR REPLACE TABLE {name} ENGINE = MergeTree ORDER BY id "
        f"AS SELECT {', '.join(select_list)} FROM numbers({row_count})"
    )


def read_onnx_inputs(workspace, table, session):
    """Return the inputs of the onnxruntime `session` for the rows of `table`. NULL is NaN or None."""
    inputs = session.get_inputs()
    select_list = ", ".join((COLUMNS | CONTAINERS)[item.name][1].format(item.name) for item in inputs)
    columns = zip(*workspace.query_rows(f"SELECT {select_list} FROM {table} ORDER BY id"), strict=True)
    return {
        item.name: np.array(values, object if item.type == "tensor(string)" else float)
        for item, values in zip(inputs, columns, strict=True)
    }
