"""The commands other than `study`, each from its flags to its files."""
