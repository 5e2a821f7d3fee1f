"""Defaults that `mumu reproduce` and the ingestion program share. The rules set no limit on time."""

PROBES = 12
IMAGE_SECONDS = 300
LOAD_SECONDS = 900
# Memory is capped above the limit, so that a package that passes the limit is still measured.
CAP_OVER_LIMIT = 1.5
