"""Run a competition on Codabench: upload and verify it, pull its submissions, and post their scores."""
