"""An output folder: its manifest, its files and its report."""
