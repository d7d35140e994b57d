"""The trainer, its loop, and the life of a run around the loop."""
