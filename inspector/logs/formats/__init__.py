"""One reader a record format. `table.py` lists them."""
