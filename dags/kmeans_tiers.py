"""
### Four tiers of countries

Sorts countries into tiers by population and economy, and lists each tier's members, from the highest down.
The figures are those of 2007, from [Gapminder](https://www.gapminder.org/data/).
"""

from airflow.providers.common.compat.sdk import DAG, task

from airflow_kmeans import Feature, KMeansSpec, KMeansTaskGroup

# Without the logarithms, China and India would squeeze all other populations into a corner of the min-max scale.
spec = KMeansSpec(
    name="places",
    source="demo.places",
    where="year = 2007",
    features=[
        Feature(column="population", log=True),
        Feature(column="gdp_per_person", log=True),
        Feature(expression="population * gdp_per_person", name="gdp", log=True),
    ],
    scaling="minmax",
    k=4,
    tiers="origin",
    id_column="country",
    database="demo",
)

with DAG("kmeans_tiers", schedule=None, doc_md=__doc__):

    @task
    def load():
        from airflow_kmeans.demo.places import load_places
        from airflow_kmeans.hooks.kmeans import connect

        with connect("clickhouse_default") as connection:
            load_places(connection)

    @task
    def list_members():
        from airflow_kmeans.hooks.kmeans import connect

        with connect("clickhouse_default") as connection:
            rows = connection.query_rows(
                "SELECT cluster, id FROM demo.kmeans_current_labels_places ORDER BY cluster DESC, rank"
            )
        tiers = {}
        for row in rows:
            tiers.setdefault(f"Tier {row['cluster']}", []).append(row["id"])
        for tier, members in tiers.items():
            print(f"{tier} ({len(members)} countries): {'; '.join(members)}")
        return tiers

    load() >> KMeansTaskGroup(group_id="tiers", spec=spec) >> list_members()
