"""Operators. Each resolves its arguments, runs a pipeline stage, and returns a small reference."""
