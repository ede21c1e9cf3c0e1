"""Makes a fix in the record that was logged, and changes nothing else in it."""
