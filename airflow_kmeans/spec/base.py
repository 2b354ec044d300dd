"""The base class of all settings, and the limits that they are checked against."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from airflow_kmeans.errors import KMeansError

MAX_K = 4096
MAX_CANDIDATES = 256
MAX_DIMENSIONS = 4096
MAX_CENTROID_NUMBERS = 2**22
MAX_CATEGORIES = 256

Text = Annotated[str, Field(min_length=1)]
Positive = Annotated[float, Field(gt=0)]


class Settings(BaseModel):
    """Immutable settings. The constructor raises `KMeansError` for an invalid value."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    if not TYPE_CHECKING:  # type checkers should see the fields as the arguments

        def __init__(self, **settings: Any) -> None:
            try:
                super().__init__(**settings)
            except ValidationError as error:
                raise KMeansError(" ".join(map(self._format_error, error.errors()))) from None

    @classmethod
    def _format_error(cls, error: Any) -> str:
        location = f"{cls.__name__}.{error['loc'][0]}" if error["loc"] else cls.__name__
        if error["type"] == "extra_forbidden":
            return f"{location} is not a setting. The settings are {', '.join(cls.model_fields)}."
        if error["type"] == "value_error":
            return f"{location}: {error['ctx']['error']}."
        actual = "" if error["type"] == "missing" else f" (got {error['input']!r:.80})"
        return f"{location}: {error['msg']}{actual}."
