"""The edges of an HRM or a TRM, across its steps and cycles."""
