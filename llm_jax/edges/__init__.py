"""A decoder's edges: from the embedding, heads and MLPs to every later input."""
