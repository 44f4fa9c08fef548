"""The schedule that continues sequences, a token at a time, from cached keys and values."""
