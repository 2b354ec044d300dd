"""Labels any table with a stored model."""
