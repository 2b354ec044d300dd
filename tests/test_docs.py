"""The manual's examples run, its links resolve, and its reference is complete."""

import html
import inspect
import logging
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest
import typer
from mkdocs.commands.build import build
from mkdocs.config import load_config

import airflow_kmeans
from airflow_kmeans.cli.main import app
from airflow_kmeans.clickhouse.connection import Connection
from airflow_kmeans.demo.flights import load_flights
from airflow_kmeans.registry.schema import TABLES
from airflow_kmeans.spec import Settings

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def get_page_id(page):
    return str(page.relative_to(ROOT))


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=get_page_id)
def test_the_examples_run(workspace, page, tmp_path, monkeypatch, caplog):
    load_flights(Connection(workspace.client))
    monkeypatch.chdir(tmp_path)
    namespace = {"client": workspace.client, "__name__": "example"}
    with caplog.at_level(logging.INFO, "airflow_kmeans.sql"):  # restores the level that a page may set
        for example in extract_examples(page):
            exec(compile(example, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_every_link_resolves(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor and "`make docs` appends" not in target.read_text():  # it checks the generated anchors itself
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_stored_table_is_described():
    text = (ROOT / "docs" / "reference" / "tables.md").read_text()
    assert [table.name for table in TABLES if f"| `{table.name}` |" not in text] == []


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The HTML of each section of the generated reference, by heading."""
    site = tmp_path_factory.mktemp("site")
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(site)))
    sections = {}
    for page in ("settings", "functions", "results", "operators", "command"):
        text = (site / "reference" / f"{page}.html").read_text()
        for heading, body in re.findall(r"<h[23] [^>]*>([\w.]+)<(.*?)(?=<h[23] |<footer)", text, re.DOTALL):
            sections[f"airflow-kmeans {heading}" if page == "command" else heading] = body
    return sections


def parse_descriptions(section):
    """Return the last cell of each table row of `section`, keyed by the name in its first cell."""
    rows = [re.findall(r"<td>(.*?)</td>", row) for row in section.split("<tr>")]
    return {re.sub(r"<.*?>", "", cells[0]): cells[-1] for cells in rows if cells}


def list_public_objects():
    """Return the exported classes and functions, and every operator and sensor."""
    objects = {getattr(airflow_kmeans, name) for name in airflow_kmeans.__all__}
    for package in (import_module("airflow_kmeans.operators"), import_module("airflow_kmeans.sensors")):
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            members = vars(import_module(module.name))
            objects |= {members[name] for name in members if re.fullmatch(r"KMeans\w*(Operator|Sensor)", name)}
    return objects


def list_argument_names(public_object):
    if not inspect.isclass(public_object):
        return set(inspect.signature(public_object).parameters)
    if issubclass(public_object, Settings):
        return set(public_object.model_fields)
    constructors = [vars(base).get("__init__") for base in public_object.__mro__ if "airflow_kmeans" in base.__module__]
    parameters = [item for function in filter(None, constructors) for item in inspect.signature(function).parameters]
    return set(parameters) - {"self", "args", "kwargs"}


def test_the_reference_has_every_exported_name_and_operator_with_its_arguments(reference):
    missing = []
    for public_object in list_public_objects():
        name = public_object.__name__
        if name not in reference or not public_object.__doc__:
            missing.append(name)
        elif not (inspect.isclass(public_object) and issubclass(public_object, Exception)):
            descriptions = parse_descriptions(reference[name])
            missing += [f"{name}.{argument}" for argument in list_argument_names(public_object) - set(descriptions)]
    assert missing == []
    assert "model_database" in parse_descriptions(reference["KMeansPruneOperator"])


def test_every_argument_and_attribute_in_the_reference_has_a_description(reference):
    descriptions = {
        f"{heading}.{name}": description
        for heading, section in reference.items()
        for name, description in parse_descriptions(section).items()
    }
    assert "Model.sse" in descriptions
    assert [name for name, description in descriptions.items() if not description] == []


def test_the_reference_has_every_option_of_every_command(reference):
    for name, command in typer.main.get_command(app).commands.items():
        words = html.unescape(reference[f"airflow-kmeans {name}"]).split()
        options = [option for parameter in command.params for option in parameter.opts if option.startswith("--")]
        assert [option for option in options if option not in words] == [], name
