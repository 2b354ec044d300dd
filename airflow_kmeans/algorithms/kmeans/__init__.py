"""k-means: its distances, its initial centroids and its assignment kernels."""
