"""--ranks with --offload: each rank pages its share of the rows from a store of its own."""
