"""Training: what the submission does not carry."""
