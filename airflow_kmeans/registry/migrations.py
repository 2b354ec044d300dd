"""Converts a model that an earlier format stored. The added columns of the tables are in `schema`."""

from airflow_kmeans.features.encodings import Cycle, Time
from airflow_kmeans.model.model import Model


def migrate_model(model: Model) -> Model:
    """Return `model` with the fields that its format did not store, where they can be derived from the others."""
    if model.moments is not None:  # stored since format 2
        return model
    # Format 1 stored column types only in the encodings of times.
    time_encodings = [encoding for encoding in model.space.encodings if isinstance(encoding, Time | Cycle)]
    return model.replace(column_types={encoding.label: encoding.type for encoding in time_encodings})
