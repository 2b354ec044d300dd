"""The SQL expressions that the profile scan evaluates for each row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from airflow_kmeans.clickhouse import sql
from airflow_kmeans.features.encodings import Array, Encoding, Map, Tags
from airflow_kmeans.features.fitting import is_scaled
from airflow_kmeans.features.logarithms import remove_logarithms
from airflow_kmeans.features.relation import build_weight_condition
from airflow_kmeans.features.space import Reader, Space
from airflow_kmeans.features.vector import Vector
from airflow_kmeans.features.vocabulary import VocabularyEncoding, has_vocabulary
from airflow_kmeans.spec import KMeansSpec

_NO_DIRECTION = "are all zeros, which have no direction under the cosine distance"


@dataclass(frozen=True)
class TextExpressions:
    """
    SQL for the parts of a `TextColumn`.

    :param texts: An array of strings if `is_array`, and otherwise one string or NULL.
    :param amounts: For a Map, the array of its values.
    """

    texts: str
    is_array: bool
    amounts: str | None = None

    @property
    def length(self) -> str:
        """SQL for the number of a row's entries."""
        return f"toUInt32({f'length({self.texts})' if self.is_array else f'{self.texts} IS NOT NULL'})"


@dataclass(frozen=True)
class ProfileColumns:
    """
    What a profile describes.

    :param values: The numeric dimensions.
    :param valid: The condition for a usable row.
    :param skip_causes: The condition for each reason why a row is not usable, by its description.
    :param array_lengths: The length of each Array feature, by label.
    :param allows_missing: A usable row can have missing values, because they will be filled in.
    :param texts: The features with a vocabulary, by label.
    """

    values: Vector
    valid: str
    weight: str | None
    skip_causes: Mapping[str, str]
    array_lengths: Mapping[str, str]
    allows_missing: bool = False
    texts: Mapping[str, TextExpressions] = field(default_factory=dict)

    @property
    def hash(self) -> str:
        """SQL for a 64-bit hash of a row's features and weight."""
        arguments = [self.values.hash] if self.values.parts else []
        for column in self.texts.values():
            arguments += [column.texts] if column.is_array else [f"ifNull({column.texts}, '')", column.length]
            arguments += filter(None, [column.amounts])
        arguments += filter(None, [self.weight])
        return arguments[0] if len(arguments) == 1 and not self.texts else f"cityHash64({', '.join(arguments)})"


def describe_missing_value(label: str) -> str:
    """Return the skip cause of the rows that have no value for the feature `label`."""
    return f"have a missing {label!r}"


def can_check_direction_early(encodings: Sequence[Encoding], spec: KMeansSpec) -> bool:
    """Return True if the raw values tell which rows have a direction under the cosine distance."""
    is_transformed = any(has_vocabulary(encoding) or is_scaled(encoding, spec) for encoding in encodings)
    return spec.distance == "cosine" and spec.missing == "skip" and not is_transformed


def build_raw_columns(
    encodings: Sequence[Encoding], spec: KMeansSpec, read: Reader, weight: str | None, *, arrays_as_bytes: bool
) -> ProfileColumns:
    """
    Return the columns for the features before any preparation.

    :param read: Gives the SQL for a feature's source value.
    :param weight: SQL for a row's weight, unless all are 1.
    :param arrays_as_bytes: The server can hash an array as a string.
    """
    allows_missing = spec.missing == "fill"
    numeric = remove_logarithms([encoding for encoding in encodings if not has_vocabulary(encoding)])
    texts = {
        encoding.label: _build_text_expressions(encoding, read(encoding.feature))
        for encoding in encodings
        if has_vocabulary(encoding)
    }
    requirements = {
        describe_missing_value(label): f"{column.texts} IS NOT NULL"
        for label, column in texts.items()
        if not (column.is_array or allows_missing)
    }
    conditions, values = list(requirements.values()), Vector(())
    skip_causes = {cause: f"NOT ({condition})" for cause, condition in requirements.items()}
    if numeric:
        space = Space.from_encodings(numeric).replace(unit_length=can_check_direction_early(encodings, spec))
        values = Vector(space.build_encoded_vector(read).parts, arrays_as_bytes)
        if allows_missing:
            lengths = (f"length({read(array.feature)}) IN (0, {array.length})" for array in _filter_arrays(numeric))
            conditions.extend(lengths)
        else:
            conditions.append(space.build_valid_sql(read))
            skip_causes |= _build_skip_causes(space, read)
    return ProfileColumns(
        values=values,
        valid=sql.join_conditions(*conditions, build_weight_condition(weight)),
        weight=weight,
        skip_causes=skip_causes | _build_weight_cause(spec, weight),
        array_lengths={array.label: f"length({read(array.feature)})" for array in _filter_arrays(numeric)},
        allows_missing=allows_missing,
        texts=texts,
    )


def build_encoded_columns(space: Space, spec: KMeansSpec, read: Reader, weight: str | None) -> ProfileColumns:
    """Return the columns for the values of `space` before scaling. `read` and `weight` are as above."""
    skip_causes = _build_skip_causes(space, read) | _build_weight_cause(spec, weight)
    return ProfileColumns(
        space.build_encoded_vector(read),
        sql.join_conditions(space.build_valid_sql(read), build_weight_condition(weight)),
        weight,
        skip_causes,
        {},
    )


def _filter_arrays(encodings: Sequence[Encoding]) -> list[Array]:
    return [encoding for encoding in encodings if isinstance(encoding, Array)]


def _build_text_expressions(encoding: VocabularyEncoding, column: str) -> TextExpressions:
    if isinstance(encoding, Map):
        return TextExpressions(encoding.build_texts_sql(column), True, encoding.build_amounts_sql(column))
    if isinstance(encoding, Tags):
        return TextExpressions(encoding.build_texts_sql(column), True)
    return TextExpressions(encoding.build_text_sql(column), False)


def _build_skip_causes(space: Space, read: Reader) -> dict[str, str]:
    problem = "a missing or extreme" if space.outliers == "drop" else "a missing"
    unnormalized = space.replace(unit_length=False)
    causes = {
        f"have {problem} {feature.encodings[0].label!r}": f"NOT ({feature.build_valid_sql(read)})"
        for feature in unnormalized.split_by_feature()
    }
    if space.unit_length:
        causes[_NO_DIRECTION] = sql.join_conditions(
            unnormalized.build_valid_sql(read), f"NOT ({space.build_valid_sql(read)})"
        )
    return causes


def _build_weight_cause(spec: KMeansSpec, weight: str | None) -> dict[str, str]:
    return {f"have no weight in {spec.weight!r}": f"{weight} = 0 OR NOT isFinite({weight})"} if weight else {}
