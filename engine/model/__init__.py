"""The model over a paged KV tensor. The only package that imports torch."""
