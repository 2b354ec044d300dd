"""Scores each K and chooses one."""
