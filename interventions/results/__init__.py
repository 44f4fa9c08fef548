"""The labels of a sweep's results, and their values as a Dataset or a table."""
