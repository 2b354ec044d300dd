"""Searches vectors and finds near-duplicates, through an index that stores them by cluster."""
