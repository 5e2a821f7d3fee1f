"""From a run to ONNX graphs, a package that runs them without torch, and a page for the browser."""
