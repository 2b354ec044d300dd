"""Plotly figures as plain data. The page's script applies the light or the dark theme."""
