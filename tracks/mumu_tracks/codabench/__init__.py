"""The companion competition on Codabench: its answer key, its scoring program and its pages."""
