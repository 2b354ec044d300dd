"""The population and income of 142 countries from 1952 to 2007 (Gapminder, gapminder.org/data, through Plotly)."""

import pyarrow as pa

from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.clickhouse.tables import Tables
from airflow_kmeans.demo.loading import create_table_if_missing

_COLUMNS = {
    **dict.fromkeys(("country", "continent"), "String"),
    "year": "UInt16",
    "population": "UInt64",
    **dict.fromkeys(("gdp_per_person", "life_expectancy"), "Float64"),
}
_GAPMINDER_COLUMNS = ["country", "continent", "year", "pop", "gdpPercap", "lifeExp"]


def load_places(db: Connection, database: str = "demo") -> None:
    """Create the table `places` in `database`, unless it exists."""
    create_table_if_missing(Tables(db, database), "places", _COLUMNS, "year, country", _read_places)


def _read_places() -> pa.Table:
    import plotly.data

    return plotly.data.gapminder(return_type="pyarrow").select(_GAPMINDER_COLUMNS).rename_columns(list(_COLUMNS))
