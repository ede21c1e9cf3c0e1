"""The caches of hosted APIs. They have no blocks and no scheduler: a call reads, writes or computes its tokens."""
