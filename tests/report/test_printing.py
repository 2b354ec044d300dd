import io

import numpy as np
import pytest
from pypdf import PdfReader

from tests.support.tables import generate_blobs

PAPER_WIDTH = 703  # A4 without the margins, in CSS pixels


def print_pages(page):
    """Return the text of each printed page, with single spaces."""
    reader = PdfReader(io.BytesIO(page.pdf(format="A4")))
    return [" ".join(sheet.extract_text().split()) for sheet in reader.pages]


def test_both_flow_charts_and_the_flat_scatter_plot_are_printed(workspace, open_report):
    points = generate_blobs(300, [[0, 0, 0], [9, 0, 5], [0, 9, 9]])[0]
    workspace.fit_model(workspace.create_points_table(points), k=3, id_column="id")
    page = open_report(workspace.fit_model(workspace.create_points_table(points[10:]), k=3, id_column="id"))
    page.click("[data-view=space]")
    page.evaluate(
        """() => addEventListener("beforeprint", () => {
            window.bandCounts = ["moves", "flow"].map((key) => {
                const chart = document.querySelector(`[data-chart=${key}]`);
                const { right, width } = chart.getBoundingClientRect();
                const boxes = queryAll("path", chart).map((path) => path.getBoundingClientRect());
                return boxes.filter((box) => box.width > 0.8 * width && box.right <= right).length;
            });
        })"""
    )
    text = " ".join(print_pages(page))
    assert min(page.evaluate("() => bandCounts")) >= 3
    assert text.partition("What changed")[2].count("Cluster 0 (") == 4  # on both sides of both charts
    assert "PC1 (" in text


@pytest.mark.parametrize("k", [12, 40])
def test_every_card_column_and_header_is_on_the_paper(workspace, open_report, k):
    points = np.random.default_rng(0).uniform(1e7, 9e7, (k, 6))
    page = open_report(workspace.fit_model(workspace.create_points_table(points), init=points))
    page.evaluate(
        """() => addEventListener("beforeprint", () => {
            const left = document.querySelector("main").getBoundingClientRect().left;
            window.tableWidth = Math.max(...queryAll("td").map((cell) => cell.getBoundingClientRect().right)) - left;
        })"""
    )
    pages = print_pages(page)
    assert page.evaluate("() => tableWidth") <= PAPER_WIDTH
    assert " ".join(pages).count("mean median") == k
    if k > 12:
        assert "Description" in pages[0]
        assert "Description" in pages[1]
    assert page.locator(".card:visible").count() == 12
