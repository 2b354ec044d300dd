"""Infers a type for each text column, or reports the cell that prevents it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import pyarrow as pa

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.files import duck
from airflow_kmeans.files.columns import Column, normalize_name
from airflow_kmeans.files.reader import DataFile
from airflow_kmeans.files.value_types import (
    BOOL,
    DATE,
    DECIMAL_COMMA,
    DECIMAL_POINT,
    INTEGER,
    LIST,
    NUMBER_TYPES,
    PLAIN_FLOAT,
    TEXT,
    UNMARKED,
    ValueType,
    build_timestamp_type,
)

SAMPLE_CELL_COUNT = 12_000
_MISSING_TEXTS = ("", "na", "n/a", "#n/a", "nan", "null", "none", r"\n")
_DECIMAL_MARKS = {PLAIN_FLOAT: ".", DECIMAL_POINT: ".", DECIMAL_COMMA: ","}
# A number after an optional sign, bracket or currency, or any text that contains a year.
_NUMBER_LIKE = re.compile(r"^([^\W\d]{1,3}[ .$])?\W*\d|\b(19|20)\d\d\b")
_ZERO_PADDED = re.compile(r"0\d+")
_DATE_ADVICE = "give --date-format, such as '%d/%m/%Y %H:%M' (%Y is a year of four digits, and %y one of two)"
_CATEGORY_ADVICE = "If the column is a category, name it in --category."


class TextColumns:
    """
    The inferred types of the text columns of a file.

    The types come from a sample of the first rows. If the load finds a later cell that does not parse, `revise_types`
    infers them again. So every cell is validated, and most files are parsed only once.
    """

    def __init__(self, file: DataFile, columns: Sequence[Column]) -> None:
        self.file = file
        self.options = file.options
        self.types: dict[Column, ValueType] = {}
        self.warnings: dict[Column, str] = {}
        self._timestamp_type = build_timestamp_type(self.options.date_format)
        self._candidates = [
            INTEGER,
            UNMARKED,
            PLAIN_FLOAT,
            DECIMAL_POINT,
            DECIMAL_COMMA,
            DATE,
            self._timestamp_type,
            BOOL,
            LIST,
        ]
        #: For each column, the inspected cells, each with the types that parse it.
        self._inspected_cells: dict[Column, dict[str, set[ValueType]]] = {column: {} for column in columns}
        if columns:
            row_count = max(100, SAMPLE_CELL_COUNT // len(columns))
            self._inspect_rows(
                file.query_rows(
                    f"SELECT {', '.join(map(self._build_cell_sql, columns))} FROM {file.rows} LIMIT {row_count}"
                )
            )

    def build_value_sql(self, column: Column) -> str:
        """Return DuckDB's SQL for a column's values. A cell that does not fit the type gives NULL."""
        return self.types[column].build_sql(self._build_cell_sql(column))

    def build_is_invalid_sql(self, column: Column, value: str) -> str:
        """Return the condition that the cell of `column` is not missing, but its parsed `value` is NULL."""
        return f"({value} IS NULL AND NOT {_build_is_missing_sql(self._build_cell_sql(column))})"

    def revise_types(self) -> None:
        """Scan the whole file for a cell of each column that does not parse, and infer the types again."""
        invalid_cells = ", ".join(
            f"min({self._build_invalid_cell_sql(column, value_type)})" for column, value_type in self.types.items()
        )
        self._inspect_rows(self.file.query_rows(f"SELECT {invalid_cells} FROM {self.file.rows}"))

    def check_text_values(self, column: Column, words: Counter[str]) -> None:
        """
        Validate the value counts `words` of a text column that is not declared a category.

        :raises KMeansError: If a feature holds mostly malformed numbers or dates.
        """
        if column.role == "profile" and any(map(_ZERO_PADDED.fullmatch, words)):
            return
        self._inspected_cells[column] |= self._find_parsing_types(words)
        self._infer_types()
        number_like = list(filter(_NUMBER_LIKE.search, words))
        if (
            number_like
            and 2 * sum(words[word] for word in number_like) >= words.total()
            and column not in self.warnings
        ):
            advice = f"Write numbers as -1234.5 is, without units. For dates and times, {_DATE_ADVICE}."
            self._reject_cell(
                column, number_like[0], f", which is not a plain number or an ISO date. {advice} {_CATEGORY_ADVICE}"
            )
        spellings: dict[str, str] = {}
        for word in sorted(words) if column.role == "measure" else ():
            other = spellings.setdefault(normalize_name(word).rstrip("."), word)
            if other != word:  # only a warning, because MB and Mb do differ
                advice = "Use one spelling if they are the same category."
                self.warnings[column] = f"{other!r} and {word!r} count as two values of {column.name!r}. {advice}"

    def _inspect_rows(self, rows: Sequence[Sequence[str | None]]) -> None:
        """Record the cells of `rows`, which have one value or None for each column, and infer the types."""
        parsing_types = self._find_parsing_types({cell for row in rows for cell in row if cell})
        for inspected, cells in zip(self._inspected_cells.values(), zip(*rows, strict=True), strict=False):
            inspected |= {cell: parsing_types[cell] for cell in cells if cell in parsing_types}
        self._infer_types()

    def _find_parsing_types(self, cells: Iterable[str]) -> dict[str, set[ValueType]]:
        """Return the types that parse each of `cells`. Missing values are excluded."""
        conditions = ", ".join(f"{value_type.build_sql('cell')} IS NOT NULL" for value_type in self._candidates)
        self.file.session.register("cells", pa.table({"cell": pa.array(list(cells), pa.string())}))
        return {
            cell: {
                value_type
                for value_type, is_parsed in zip(self._candidates, results, strict=True)
                if is_parsed and not (value_type in NUMBER_TYPES and "_" in cell)  # DuckDB reads 2024_01 as 202401
            }
            for cell, *results in self.file.query_rows(
                f"SELECT cell, {conditions} FROM cells WHERE NOT {_build_is_missing_sql('cell')}"
            )
        }

    def _infer_types(self) -> None:
        self.types = {column: self._infer_type(column) for column in self._inspected_cells}

    def _infer_type(self, column: Column) -> ValueType:
        inspected = self._inspected_cells[column]
        parse_counts = Counter(value_type for value_types in inspected.values() for value_type in value_types)
        if column.role == "code":  # 007 is not 7, and NA may be Namibia
            return INTEGER if parse_counts[INTEGER] == len(inspected) and self.file.format == "csv" else TEXT
        if column.role == "profile" and any(map(_ZERO_PADDED.fullmatch, inspected)):
            return TEXT
        best_type = max(self._candidates, key=lambda value_type: parse_counts[value_type])
        if inspected and (not parse_counts[best_type] or (best_type is BOOL and parse_counts[BOOL] < len(inspected))):
            return TEXT
        if best_type in NUMBER_TYPES and 2 * parse_counts[self._timestamp_type] > len(
            inspected
        ):  # under a format such as %Y%m%d
            best_type = self._timestamp_type
        elif best_type in _DECIMAL_MARKS and self.options.decimal not in (None, _DECIMAL_MARKS[best_type]):
            best_type = DECIMAL_POINT if best_type is DECIMAL_COMMA else DECIMAL_COMMA
        elif (
            best_type in _DECIMAL_MARKS
            and not self.options.decimal
            and parse_counts[DECIMAL_POINT] == parse_counts[DECIMAL_COMMA] == len(inspected)
        ):
            return self._infer_decimal_mark(column)
        invalid_cell = next((cell for cell in inspected if best_type not in inspected[cell]), None)
        if invalid_cell is None:
            return best_type
        mark = _DECIMAL_MARKS.get(best_type)
        if mark and inspected[invalid_cell] & set(_DECIMAL_MARKS):
            return self._reject_cell(
                column, invalid_cell, f", but the column's decimal mark is {mark!r}. Use one decimal mark."
            )
        date_advice = f"{_DATE_ADVICE}, " if best_type in (DATE, self._timestamp_type) else ""
        advice = f"Correct that cell, {date_advice}or name its text in --missing-text."
        return self._reject_cell(column, invalid_cell, f" among its {best_type.plural}. {advice} {_CATEGORY_ADVICE}")

    def _infer_decimal_mark(self, column: Column) -> ValueType:
        """Choose for numbers such as 1,234 and 1.234, whose mark may separate decimals or thousands."""
        inspected = self._inspected_cells[column]
        has_decimal_commas = any(
            value_types == {DECIMAL_COMMA} for cells in self._inspected_cells.values() for value_types in cells.values()
        )
        if self.file.layout.separator == "," and not has_decimal_commas and not any("," in cell for cell in inspected):
            return (
                PLAIN_FLOAT if all(PLAIN_FLOAT in value_types for value_types in inspected.values()) else DECIMAL_POINT
            )
        point_sql = self._build_invalid_cell_sql(column, DECIMAL_POINT)
        comma_sql = self._build_invalid_cell_sql(column, DECIMAL_COMMA)
        unambiguous_cell = f"coalesce({point_sql}, {comma_sql})"
        for (cell,) in self.file.query_rows(
            f"SELECT {unambiguous_cell} AS cell FROM {self.file.rows} WHERE cell NOTNULL LIMIT 1"
        ):
            inspected |= self._find_parsing_types([cell])
            return self._infer_type(column)
        advice = "Give the decimal mark, with --decimal . or --decimal ,"
        marked = next(cell for cell in inspected if UNMARKED not in inspected[cell])
        return self._reject_cell(column, marked, f", in which the mark may separate decimals or thousands. {advice}")

    def _reject_cell(self, column: Column, cell: str, reason: str) -> ValueType:
        """Raise `KMeansError` for a measure. For any other column, record a warning and return `TEXT`."""
        if "..." in cell and cell.startswith("["):
            reason = ", a list that was cut short by '...' as it was printed. Save the vectors whole, as with tolist()."
        if column not in self.warnings:
            cell_sql = TEXT.build_sql(self._build_cell_sql(column))
            row = self.file.find_row_number(f"{cell_sql} = {TEXT.build_sql(duck.quote_string(cell))}")
            message = f"In row {row:,} of {self.file.path}, the column {column.name!r} has {cell!r:.80}{reason}"
            if column.role == "measure":
                raise KMeansError(message)
            self.warnings[column] = f"{message} The column is loaded as text."
        return TEXT

    def _build_invalid_cell_sql(self, column: Column, value_type: ValueType) -> str:
        """Return SQL for the cell if `value_type` does not parse it, and otherwise for NULL."""
        cell = self._build_cell_sql(column)
        return f"if({self.build_is_invalid_sql(column, value_type.build_sql(cell))}, {cell}, NULL)"

    def _build_cell_sql(self, column: Column) -> str:
        """Return SQL for the cell as text, or for NULL if it is one of the user's texts for a missing value."""
        cell = column.sql if column.type == "VARCHAR" else f"(to_json({column.sql}) ->> '$')"
        texts = self.options.missing_text
        return f"if({_build_is_missing_sql(cell, texts)}, NULL, {cell})" if texts else cell


def _build_is_missing_sql(cell: str, texts: Iterable[str] = _MISSING_TEXTS) -> str:
    literals = ", ".join(duck.quote_string(text.strip().lower()) for text in texts)  # IN would become a join
    return f"coalesce(list_contains([{literals}], lower(trim({cell}))), true)"
