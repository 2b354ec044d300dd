"""The base of everything that is stored as JSON."""

from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator

Floats = NDArray[np.float64]
StoredFloats = Annotated[
    Floats, PlainValidator(lambda values: np.asarray(values, dtype=float)), PlainSerializer(np.ndarray.tolist)
]


class Record(BaseModel):
    """An immutable value that is serializable as JSON."""

    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="strings", serialize_by_alias=True)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes` replaced, without validation."""
        return self.model_copy(update=changes)
