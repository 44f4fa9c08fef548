"""Figures of results. They use no pyplot state, so they are safe in any program."""
