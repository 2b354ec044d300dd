import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from itertools import takewhile

import numpy as np
import pytest

from airflow_kmeans import Registry
from airflow_kmeans.cli.display import print_model
from tests.support.command import run_command, run_fit

LONG_NAME = "Wholesale customers who order rarely but in very large quantities"


def print_on_terminal(model):
    """Return the lines that `print_model` writes to a pseudoterminal, without their styles."""
    master, slave = os.openpty()

    def read_output():
        output = b""
        with suppress(OSError):  # Linux reports the end of the output as an error
            while chunk := os.read(master, 65536):
                output += chunk
        os.close(master)
        return output.decode()

    with ThreadPoolExecutor(1) as pool:
        output = pool.submit(read_output)
        with os.fdopen(slave, "w", encoding="utf-8") as terminal, redirect_stdout(terminal):
            print_model(model)
    return re.sub(r"\x1b\[[\d;]*m", "", output.result()).splitlines()


def remove_explanation(lines):
    """Return the `lines` before the suggested names and the rules, which the terminal wraps by itself."""
    return list(takewhile(lambda line: not line.startswith("Cluster "), lines))


def fit_wide_model(workspace, k):
    points = np.random.default_rng(0).uniform(100, 999, (k, 64)).round(1)
    workspace.fit_model(workspace.create_points_table(points), init=points)
    Registry(workspace.client).name_clusters("model", {0: LONG_NAME})
    return Registry(workspace.client).load("model"), {f"{value:g}" for value in points[:, :30].flat}


@pytest.mark.parametrize("k", [16, 40])
def test_a_wide_table_has_one_line_for_each_row_in_a_pipe(workspace, capsys, k):
    model, values = fit_wide_model(workspace, k)
    capsys.readouterr()
    print_model(model)
    output = capsys.readouterr().out
    assert values <= set(output.split())
    assert LONG_NAME in output
    assert len(remove_explanation(output.splitlines())) < 50


@pytest.mark.parametrize("k", [16, 40])
def test_a_wide_table_is_split_into_blocks_on_a_terminal(workspace, monkeypatch, k):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")
    model, values = fit_wide_model(workspace, k)
    lines = remove_explanation(print_on_terminal(model))
    assert max(map(len, lines)) <= 80
    assert values | set(LONG_NAME.split()) <= set(" ".join(lines).split())


def test_compare_prints_no_escaped_line_break(workspace, embedded_directory):
    features = workspace.create_points_table([0, 1, 10, 11])
    for _ in range(2):
        workspace.fit_model(features, k=2)
    options = ["--home", embedded_directory.parent, "--database", workspace.database]
    assert run_command("compare", "model", 1, 2, *options).out.startswith("model, from version 1 to version 2\n\n")


def test_the_notes_name_modes_and_mismatches_and_offer_the_map(workspace):
    workspace.create_table("lon Float64, lat Float64, kind String", "(13, 52, 'a'), (14, 53, 'b'), (14, 53, 'b')")
    table = f"{workspace.database}.data"
    output = run_fit(workspace, table, "--features", "kind", "--algorithm", "prototypes", "-k", 1).out
    assert "Mismatches 1\n" in output
    assert "A category shows its cluster's mode" in output
    assert "--longitude lon --latitude lat" in run_fit(workspace, table, "--features", "lon,lat", "-k", 2).out
