"""The studies of "Dissecting Hierarchical Reasoning Models", a file each, with their controls."""
