"""The command `export`."""

from pathlib import Path
from typing import Annotated

from airflow_kmeans.cli.connection import ConnectionOptions
from airflow_kmeans.cli.options import Name, Version, build_option
from airflow_kmeans.exports.formats import export_model


def export(
    name: Name,
    *,
    output: Annotated[Path, build_option("FILE", "A name that ends in .onnx or .json.", "--output", "-o")],
    version: Version = None,
    connection: ConnectionOptions,
) -> None:
    """Write a model as an ONNX graph or as JSON, and print the file's path."""
    with connection.open_registry() as registry:
        model = registry.load(name, version)
    print(export_model(model, output))
