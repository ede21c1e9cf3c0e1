"""From paths to records: folders, compression, encodings, and the JSON, CSV, YAML, Parquet and text containers."""
