"""Defaults that `mumu reproduce` and the ingestion program share. The rules set no limit on time."""

PROBES = 12
IMAGE_SECONDS = 300
LOAD_SECONDS = 900
