"""What the core needs of a framework: arrays, random state, graphs and ranks."""
