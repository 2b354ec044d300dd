"""A fitted model and the rules that relate its versions. This package does no I/O."""
