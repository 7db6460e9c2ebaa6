"""`fit`, and one file per named scheme."""
