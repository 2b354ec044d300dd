"""Renders the templates. They escape every value, so that users' names stay text."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.features.encodings import format_number
from airflow_kmeans.report.wording import format_percent, format_row_count


@dataclass(frozen=True)
class Problem:
    """A failure, such as a failed task, with its cause and the recommended action."""

    title: str
    cause: str
    advice: str = ""


@dataclass(frozen=True)
class Link:
    """Another model that the reader can switch to."""

    title: str
    url: str
    current: bool


@dataclass(frozen=True)
class Progress:
    """The state of an unfinished run. The page polls `url`, and reloads when the response differs from `digest`."""

    url: str
    digest: str


_ENVIRONMENT = Environment(
    loader=PackageLoader("airflow_kmeans.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {
    "format_count": "{:,}".format,
    "format_row_count": format_row_count,
    "format_percent": format_percent,
    "format_number": format_number,
}


def render_template(template: str, **values: object) -> str:
    """Return the HTML of `template` with the variables `values`."""
    return _ENVIRONMENT.get_template(template).render(values)


def render_notice(title: str, text: str = "", *, problems: Sequence[Problem] = (), waiting: bool = False) -> str:
    """Return a page whose `title`, `text` and `problems` explain a missing report. With `waiting` it reloads itself."""
    return render_template("notice.html", title=title, text=text, problems=problems, waiting=waiting)


def write_page(path: str | PathLike[str], page: str) -> Path:
    """Write the HTML `page` to `path`, and return the absolute path. Raise `KMeansError` if it is not writable."""
    file = Path(path).expanduser().resolve()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(page, encoding="utf-8")
    except OSError as error:
        raise KMeansError(f"The report cannot be written to path={str(file)!r}: {error.strerror}.") from None
    return file
