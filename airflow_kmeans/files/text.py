"""Converts a text file or a worksheet to UTF-8 for DuckDB, and finds the header of a CSV file."""

import csv
import io
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TextIO

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.files.formats import get_compression, get_format
from airflow_kmeans.files.options import ReadOptions

#: Returns the number of required columns that a row names.
HeaderScorer = Callable[[Sequence[str]], int]

_MAX_HEADER_LINES = 50
_WELL_QUOTED = re.compile(r'[^"]*|"[^"]*"([,;\t| ]"[^"]*")*\n')


def convert_to_utf8(path: Path, options: ReadOptions, directory: Path) -> Path:
    """Return `path` if it is UTF-8 with LF line endings, or else a converted copy in `directory`."""
    encoding = options.encoding or "utf-8"
    with path.open("rb") as file:
        is_utf8 = encoding == "utf-8" and not get_compression(path) and get_format(path) != "workbook"
        if is_utf8 and not any(b"\r" in block for block in iter(lambda: file.read(2**20), b"")):
            return path
    with _open_copy(path, directory) as output:
        if get_format(path) == "workbook":
            csv.writer(output, lineterminator="\n").writerows(_read_sheet_rows(path, options.sheet))
        else:
            with io.TextIOWrapper(pa.input_stream(path, get_compression(path)), encoding) as text:
                shutil.copyfileobj(text, output)
    return Path(output.name)


def blank_header_lines(path: Path, line_count: int, directory: Path) -> Path:
    """Return `path`, or a copy with the first `line_count` lines blank if their quotes would mislead DuckDB."""
    with path.open(encoding="utf-8-sig") as text:
        if all(_WELL_QUOTED.fullmatch(line) for line in islice(text, line_count)):
            return path
    with path.open(encoding="utf-8") as text, _open_copy(path, directory) as output:
        output.writelines("\n" for _ in islice(text, line_count))
        shutil.copyfileobj(text, output)
    return Path(output.name)


def _open_copy(path: Path, directory: Path) -> TextIO:
    copy = directory.joinpath(*path.resolve().parts[1:])  # Hive partitions such as city=Rome are columns
    copy.parent.mkdir(parents=True, exist_ok=True)
    return copy.open("w", encoding="utf-8", newline="")


def _read_sheet_rows(path: Path, sheet: str | None) -> Iterator[list[object]]:
    try:
        workbook = CalamineWorkbook.from_path(path)
        if sheet and sheet not in workbook.sheet_names:
            raise KMeansError(f"{path} has no sheet {sheet!r}. It has {', '.join(workbook.sheet_names)}.")
        for row in workbook.get_sheet_by_name(sheet or workbook.sheet_names[0]).to_python(skip_empty_area=False):
            yield [str(cell).removesuffix(".0") if isinstance(cell, float) else cell for cell in row]
    except CalamineError as error:
        raise KMeansError(f"{path} cannot be read: {error}.") from None


@dataclass(frozen=True)
class CsvLayout:
    """
    The dialect and the header of a CSV file.

    :param skipped_lines: The number of lines above the first row, including the header.
    :param quotes_text: Text is always quoted, as R writes it. A bare NA is then a missing value in any column.
    """

    separator: str
    header: tuple[str, ...]
    skipped_lines: int
    quotes_text: bool = field(default=False, compare=False)


def find_layout(path: Path, options: ReadOptions, score: HeaderScorer) -> CsvLayout | None:
    """
    Return the layout whose header is the first row with the highest `score`, or None if there is no row.

    :raises KMeansError: If the header has an unclosed quotation mark.
    """
    skip_lines = options.skip_lines or 0
    with path.open(encoding="utf-8-sig") as file:
        lines = list(islice(file, skip_lines, skip_lines + _MAX_HEADER_LINES))
    candidates = [
        candidate
        for separator in options.separator or ",;\t| "
        for candidate in _list_layouts(lines, separator, options)
    ]
    if options.header and candidates:
        names = tuple(options.header.split(","))
        same_width = [candidate for candidate in candidates if len(candidate.header) == len(names)] or candidates
        first = min(
            same_width, key=lambda candidate: (candidate.skipped_lines, candidate.separator == ",")
        )  # a comma may be a decimal mark
        return CsvLayout(first.separator if names[1:] else ",", names, skip_lines)
    layout = max(
        candidates,
        key=lambda candidate: (score(candidate.header), -candidate.skipped_lines, len(candidate.header)),
        default=None,
    )
    if layout and any("\n" in title and title.count(layout.separator) > 1 for title in layout.header):
        raise KMeansError(f"The header of {path.name} has a quotation mark that is not closed.")
    return layout


def _list_layouts(lines: list[str], separator: str, options: ReadOptions) -> Iterator[CsvLayout]:
    """Yield each row that could be the header, because it is wider than all rows above it."""
    csv.field_size_limit(2**30)
    reader = csv.reader(lines, delimiter=separator)
    max_width = 0
    rows = [(row, reader.line_num) for row in reader]
    for (_, start), (row, end), (next_row, _) in zip([([], 0), *rows], rows, [*rows[1:], ([], 0)], strict=False):
        width = max((index for index, cell in enumerate(row, 1) if cell.strip()), default=0)
        if width > max_width:
            max_width = width
            rest = "".join(lines[end:])
            all_quoted = all(f'"{cell}"' in lines[start] for cell in row)
            has_row_names = all_quoted and rest[:1] == '"' and len(next_row) == len(row) + 1 and next_row[-1] != ""
            if separator != " " or all_quoted or options.separator:
                header = ("", *row) if has_row_names else tuple(row)
                yield CsvLayout(separator, header, (options.skip_lines or 0) + end, all_quoted and '"' in rest)
