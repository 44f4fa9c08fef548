"""The circuit for indirect objects, and that for greater-than, beside the published ones."""
