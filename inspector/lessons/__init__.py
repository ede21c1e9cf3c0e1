"""Lessons: scripts that drive the real engine, and say what they measured. One lesson a file, in `topics`."""
