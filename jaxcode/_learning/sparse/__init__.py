"""Learners whose time and memory follow the nonzeros of a sparse matrix."""
