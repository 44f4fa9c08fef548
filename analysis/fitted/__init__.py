"""What is fitted to activations: probes and sparse autoencoders, and their files."""
