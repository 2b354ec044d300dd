"""Provides the mean vector of each group of a table, as a view to cluster."""
