"""Reading records and images from JSON, Parquet and archives."""
