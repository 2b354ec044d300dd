"""Reads a source's rows: the profile scan, the assignment scan, and the scratch tables that they use."""
