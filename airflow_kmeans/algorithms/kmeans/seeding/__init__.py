"""The first centroids, which the worker finds on the sample."""
