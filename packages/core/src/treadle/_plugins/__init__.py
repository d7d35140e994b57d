"""Hooks, the plugins that implement them, and triggers."""
