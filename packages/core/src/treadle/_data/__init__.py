"""Batches, and the place in them that a resume goes back to."""
