"""Chooses the format of an export by the file's extension."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from airflow_kmeans.errors import KMeansError

if TYPE_CHECKING:
    from airflow_kmeans.model.model import Model


def check_export_path(path: Path) -> None:
    """Raise `KMeansError` unless the extension of `path` names a format."""
    if path.suffix.lower() not in (".onnx", ".json"):
        raise KMeansError(f"The extension of {str(path)!r} names no export format. Use .onnx or .json.")


def export_model(model: Model, path: Path) -> Path:
    """Write `model` in the format that the extension of `path` names, and return the file's path."""
    check_export_path(path)
    return model.export_onnx(path) if path.suffix.lower() == ".onnx" else model.export_json(path)
