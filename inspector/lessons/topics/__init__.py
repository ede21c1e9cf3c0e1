"""One lesson a file. A new one is a file here, and a line in `inspector/lessons/table.py`."""
