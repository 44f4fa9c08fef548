"""The edited forward pass, and the schedules that run it on the devices."""
