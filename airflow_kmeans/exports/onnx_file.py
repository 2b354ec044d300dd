"""A model's preparation and assignment as one ONNX file."""

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from airflow_kmeans.errors import KMeansError
from airflow_kmeans.exports.assignment import build_assignment_graph
from airflow_kmeans.exports.writing import write_atomically
from airflow_kmeans.features.graph import Graph, Node
from airflow_kmeans.model.model import Model
from airflow_kmeans.version import __version__

try:
    from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
except ImportError:
    raise KMeansError("Exporting to ONNX needs the package onnx. Run: pip install 'airflow-kmeans[onnx]'") from None

_ML_DOMAIN = "ai.onnx.ml"
# Fixed, so that a file does not require a runtime as new as the installed `onnx`.
_OPSETS = {"": 18, _ML_DOMAIN: 2}
_IR_VERSION = 8
_INPUT_TYPES = {float: TensorProto.DOUBLE, str: TensorProto.STRING}
_OUTPUT_TYPES = {"kmeans_cluster": TensorProto.INT64, "kmeans_distance": TensorProto.DOUBLE}
_SKIPPED_CLUSTER = -1


def write_onnx(model: Model, path: str | os.PathLike[str]) -> Path:
    """Write the file for `Model.export_onnx`, and return its path."""
    try:
        graph = _build_graph(model)
    except KMeansError as error:
        raise KMeansError(f"The model {model.name!r} cannot be exported to ONNX. {error}") from None
    onnx_model = helper.make_model(
        _convert_graph(graph, model.name),
        opset_imports=[helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()],
        ir_version=_IR_VERSION,
        producer_name="airflow-kmeans",
        producer_version=__version__,
        model_version=model.version,
    )
    helper.set_model_props(onnx_model, {"cluster_names": json.dumps(model.names)})
    return write_atomically(path, onnx_model.SerializeToString())


def _build_graph(model: Model) -> Graph:
    graph, clusters = Graph(model.column_types), model.clusters
    points, is_valid = model.space.build_graph(graph)
    if reserved_names := graph.inputs.keys() & _OUTPUT_TYPES:
        raise KMeansError(f"The column {min(reserved_names)!r} has the name of an output. Rename it in a view.")
    assignment = build_assignment_graph(clusters, points)
    cluster_ids = assignment.score_index.look_up(np.take(model.cluster_ids, clusters.owners))
    outputs = is_valid.select(cluster_ids, _SKIPPED_CLUSTER), is_valid.select(assignment.distance, math.nan)
    graph.nodes += [
        Node("Identity", [tensor.name], name, {}) for name, tensor in zip(_OUTPUT_TYPES, outputs, strict=True)
    ]
    return graph


def _convert_graph(graph: Graph, name: str) -> GraphProto:
    inputs = [
        helper.make_tensor_value_info(column, _INPUT_TYPES[element_type], ["N", *row_shape])
        for column, (element_type, row_shape) in graph.inputs.items()
    ]
    outputs = [helper.make_tensor_value_info(output, data_type, ["N"]) for output, data_type in _OUTPUT_TYPES.items()]
    constants = [numpy_helper.from_array(values, key) for key, values in graph.constants.items()]
    return helper.make_graph(list(map(_convert_node, graph.nodes)), name, inputs, outputs, constants)


def _convert_node(node: Node) -> NodeProto:
    attributes: dict[str, Any] = {
        key: helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value
        for key, value in node.attributes.items()
    }
    domain = _ML_DOMAIN if node.operator == "LabelEncoder" else None
    return helper.make_node(node.operator, node.inputs, [node.output], domain=domain, **attributes)
