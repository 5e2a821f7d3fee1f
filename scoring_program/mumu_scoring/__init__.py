"""Rules, formats, validation and scoring of the MUMU Challenge."""
