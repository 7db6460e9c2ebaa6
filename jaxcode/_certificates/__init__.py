"""Join a scheme, data and a bound into a `Certificate`."""
