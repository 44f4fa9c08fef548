"""The schedule of attribution: one backward pass serves many conditions."""
