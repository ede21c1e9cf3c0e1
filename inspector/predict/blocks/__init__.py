"""Drives the scheduler without a model, over one replica or several."""
