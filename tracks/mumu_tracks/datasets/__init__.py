"""Finding a benchmark's questions, and choosing among them."""
