"""What all studies share: verdicts on their claims, and the cache that they resume from."""
