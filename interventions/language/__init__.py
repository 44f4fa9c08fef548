"""What users write: edits, records, and the marks that vary their arguments."""
