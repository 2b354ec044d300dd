"""Runs the command in this process, on the embedded ClickHouse of the `workspace` fixture."""

import json
import os
import signal
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from unittest.mock import patch

from airflow_kmeans.cli.main import main


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        assert (self.code, self.out) == (1, "")
        return self.err[self.err.index("Error: ") :]


def run_command(*arguments):
    out, err, handler = StringIO(), StringIO(), signal.getsignal(signal.SIGTERM)
    with patch("sys.argv", ["airflow-kmeans", *map(str, arguments)]), redirect_stdout(out), redirect_stderr(err):
        try:
            main()
        except SystemExit as end:
            return Outcome(end.code, out.getvalue(), err.getvalue())
        finally:
            signal.signal(signal.SIGTERM, handler)
    raise AssertionError("The command did not exit.")


def run_fit(workspace, source, *arguments):
    home = Path(os.environ["AIRFLOW_HOME"]).parent
    return run_command("fit", source, *arguments, "--home", home, "--database", workspace.database)
