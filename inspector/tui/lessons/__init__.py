"""The parts of the screen that only lessons have."""
