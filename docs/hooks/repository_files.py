"""A MkDocs hook that adds the repository's files outside docs/ to the site, so that links to them work in both."""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[2]
_ROOT_PAGES = ("CHANGELOG.md", "CONTRIBUTING.md")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add `_ROOT_PAGES`, and a page with the source of each example DAG."""
    for name in _ROOT_PAGES:
        files.append(File.generated(config, name, content=(_ROOT / name).read_text().replace("](docs/", "](")))
    examples = [f"## {path.stem}\n\n````py\n{path.read_text()}````" for path in sorted(_ROOT.glob("dags/*.py"))]
    files.append(File.generated(config, "examples.md", content="\n\n".join(["# Example DAGs", *examples])))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Point the links that leave docs/ at the pages of `on_files`."""
    markdown = re.sub(r"\.\./dags/(\w+)\.py\)", r"examples.md#\1)", markdown)
    return re.sub(rf"\.\./({'|'.join(_ROOT_PAGES)})", r"\1", markdown)
