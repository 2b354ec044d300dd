"""k-means with `size_min` and `size_max`, which an offset to each cluster's cost enforces."""
