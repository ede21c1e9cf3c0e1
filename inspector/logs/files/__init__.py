"""From bytes to records: encodings, and the JSON, CSV and text containers."""
