"""What all studies share: their registry, the loop that runs them, their tables and verdicts."""
