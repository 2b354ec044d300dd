"""Finds the columns that a spec needs in a file's header."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.files import duck
from airflow_kmeans.files.reader import DataFile
from airflow_kmeans.scans.source import suggest_name
from airflow_kmeans.spec import KMeansSpec, StartRows

#: "measure" is a numeric input, "code" is an id or a category, and "profile" is only shown in the report.
Role = Literal["measure", "code", "profile", "sql"]

_SPARK_VECTOR_FIELDS = {"type", "size", "indices", "values"}
_HEADER_ADVICE = (
    "If the file has no header, name its columns with --header a,b,c. If spaces separate them, give --separator ' '. "
    "--skip-lines leaves out lines above the header, and --sheet chooses a workbook's sheet."
)


@dataclass(frozen=True)
class Column:
    """
    A column of a file, or a field of its objects.

    :param name: As the spec spells it, which may differ from the header in letter case and spaces.
    :param sql: DuckDB's SQL for its values, whose type is `type`.
    """

    name: str
    sql: str
    type: str
    role: Role = "sql"


@dataclass(frozen=True)
class RequiredColumns:
    """The columns that `spec` and the `group_by` columns read from a file."""

    spec: KMeansSpec
    group_by: Sequence[str] = ()

    def count_matches(self, header: Sequence[str]) -> int:
        """Return the number of required columns that `header` contains."""
        required_names = {normalize_name(name) for name in self._get_roles(header)}
        return len(required_names & set(map(normalize_name, header)))

    def resolve_columns(self, file: DataFile) -> list[Column]:
        """Return the required columns of `file`. Raise `KMeansError` if one is missing or ambiguous."""
        fields: list[Column] = []
        for index, (name, duck_type) in enumerate(zip(file.header, file.types, strict=True)):
            fields += _flatten_fields(name, f"c{index}", duck_type)
        roles = self._get_roles([field.name for field in fields])
        if not roles:
            raise KMeansError(f"The features use no column of {file.path}. {suggest_name('', file.header)}")
        return [replace(_find_column(file, fields, name), name=name, role=role) for name, role in roles.items()]

    def _get_roles(self, header: Sequence[str]) -> dict[str, Role]:
        spec = self.spec
        profile = spec.profile
        measures = [spec.weight, spec.window.column if spec.window else None, profile.longitude, profile.latitude]
        names_by_role: dict[Role, Iterable[str | None]] = {
            "sql": self._find_names_in_sql(header),
            "profile": profile.columns,
            "code": [
                spec.id_column,
                *self.group_by,
                *(feature.column for feature in spec.features if feature.category),
            ],
            "measure": [
                *(name for feature in spec.features if not feature.category for name in feature.columns),
                *measures,
            ],
        }
        return {name: role for role, names in names_by_role.items() for name in names if name}

    def _find_names_in_sql(self, header: Sequence[str]) -> Iterator[str]:
        """Yield each spelling of a name of `header` in the spec's SQL, outside string literals."""
        init_condition = self.spec.init.where if isinstance(self.spec.init, StartRows) else None
        sql = "\n".join(
            filter(None, [self.spec.where, init_condition, *(feature.expression for feature in self.spec.features)])
        )
        sql = re.sub(r"""(`[^`]*`|"[^"]*")|'(?:[^'\\]|\\.)*'""", r"\1", sql)
        for column_name in filter(None, map(str.strip, header)) if sql else ():
            yield from re.findall(rf"(?<!\w){re.escape(column_name)}(?![\w(]|\.\w)", sql, re.IGNORECASE)


def _flatten_fields(column_name: str, sql: str, duck_type: Any) -> Iterator[Column]:
    """Yield a column and, for a struct, each nested field as `column.field`."""
    children = dict(duck_type.children) if duck_type.id == "struct" else {}
    if set(children) == _SPARK_VECTOR_FIELDS:
        dense = f"[coalesce({sql}.values[list_position({sql}.indices, i)], 0) FOR i IN range({sql}.size)]"
        yield Column(column_name, f"if({sql}.type = 1, {sql}.values, {dense})", "DOUBLE[]")
    else:
        yield Column(column_name, sql, str(duck_type))
    for name, child in children.items():
        yield from _flatten_fields(f"{column_name}.{name}", f"{sql}[{duck.quote_string(name)}]", child)


def _find_column(file: DataFile, fields: Sequence[Column], name: str) -> Column:
    exact_matches = [field for field in fields if field.name.strip() == name]
    matches = exact_matches or [field for field in fields if normalize_name(field.name) == normalize_name(name)]
    if len(matches) > 1:
        raise KMeansError(f"{file.path} has {len(matches)} columns named {name!r}. Rename all but one.")
    if not matches:
        names = [field.name for field in fields if field.name]
        advice = suggest_name(name, names)
        is_misspelled = len(fields) > 1 and difflib.get_close_matches(name.lower(), list(map(str.lower, names)))
        if file.format == "csv" and not is_misspelled:
            advice += f" {_HEADER_ADVICE}"
        raise KMeansError(f"{file.path} has no column {name!r}. {advice}")
    return matches[0]


def normalize_name(text: str) -> str:
    """Return `text` NFKC-normalized and case-folded, with whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
