"""Measures a stored model's clusters, and shows them on one HTML page."""
