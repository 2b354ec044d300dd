"""Turns columns into points, as SQL text. Nothing here sends a query."""
