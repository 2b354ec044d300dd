"""Explains a model: rules in the source's units, feature importances and suggested names."""
