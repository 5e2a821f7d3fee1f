"""Each benchmark's rows, prompts and rules for reading a reply."""
