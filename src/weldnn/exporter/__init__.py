"""Writes graphs as standard ONNX. `api.export` takes any model, and `model.write_graph` a `Graph`."""
