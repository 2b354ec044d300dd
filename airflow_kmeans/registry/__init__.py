"""Stores runs and versions, matches cluster ids, publishes, and keeps the views that readers use."""
