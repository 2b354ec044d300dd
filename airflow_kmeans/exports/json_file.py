"""A whole model as one JSON file."""

import json
import os
from pathlib import Path

from pydantic import ValidationError

from airflow_kmeans.clickhouse.tables import FORMAT_VERSION
from airflow_kmeans.errors import KMeansError
from airflow_kmeans.exports.writing import write_atomically
from airflow_kmeans.model.model import Model
from airflow_kmeans.registry.migrations import migrate_model


def write_json(model: Model, path: str | os.PathLike[str]) -> Path:
    """Write the file for `Model.export_json`, and return its path."""
    return write_atomically(path, f'{{"format":{FORMAT_VERSION},"model":{model.model_dump_json()}}}\n'.encode())


def load_model(path: str | os.PathLike[str]) -> Model:
    """
    Read a model that `Model.export_json` wrote. It needs no connection.

    The file can hold SQL, such as a feature's expression, which `Model.predict` runs. Load only files that you trust.

    :param path: The JSON file.
    :return: The model as it was exported, with its cluster names.
    :raises KMeansError: If the file is unreadable, is no exported model, or has a newer format than this release.
    """
    try:
        document = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise KMeansError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise KMeansError(f"{path} is not valid JSON: {error}. Give a file that export_json wrote.") from None
    if not (isinstance(document, dict) and isinstance(document.get("format"), int)):
        raise KMeansError(f"{path} has no format number. Give a file that export_json wrote.")
    if document["format"] > FORMAT_VERSION:
        raise KMeansError(
            f"{path} has format {document['format']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade airflow-kmeans."
        )
    try:
        return migrate_model(Model.model_validate(document.get("model")))
    except ValidationError as error:
        problem = error.errors()[0]
        location = ".".join(map(str, ("model", *problem["loc"])))
        raise KMeansError(f"{path} is not a valid model: {location}: {problem['msg']}.") from None
