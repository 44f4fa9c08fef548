"""`scanlens sweep` and `scanlens merge`: any sweep, from a file."""
