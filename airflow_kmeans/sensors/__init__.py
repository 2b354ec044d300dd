"""Sensors that wait for fresh rows, for shards, or for a K to converge."""
