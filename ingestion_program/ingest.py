"""Codabench's ingestion program: python ingest.py INPUT_DATA UPLOAD OUTPUT"""

import sys

from mumu_ingestion.program import main

if __name__ == "__main__":
    sys.exit(main())
