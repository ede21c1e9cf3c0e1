"""Event sources, and the view of the cache that their events fold into."""
