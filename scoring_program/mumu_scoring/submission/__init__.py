"""Reading and checking a submission. Nothing in one is ever imported, unpickled or run."""
