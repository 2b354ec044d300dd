"""A model as a file: an ONNX graph for services without this package, or JSON that `load_model` reads."""
