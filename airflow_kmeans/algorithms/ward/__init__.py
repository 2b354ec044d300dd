"""Ward's hierarchical clustering, over the distinct points of a small table or over cells of a large one."""
