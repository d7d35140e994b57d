"""One step: the updater that takes it, and what it reports."""
