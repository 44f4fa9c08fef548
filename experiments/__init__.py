"""The studies, their reports and the `scanlens` command."""
