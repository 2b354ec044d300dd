"""k-prototypes: modes for categories and means for numbers. With categories alone it is k-modes."""
