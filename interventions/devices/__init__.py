"""Devices, hosts, and how much fits on them."""
