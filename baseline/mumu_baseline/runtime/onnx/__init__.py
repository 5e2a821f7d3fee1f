"""An exported model in ONNX Runtime. It answers the pipeline's calls as the torch model does."""

GRAPHS_FILE = "graphs.json"
"""What a model/ folder with ONNX graphs says about them."""
GRAPHS_FORMAT = 1
