"""The schedule that runs whole examples, each in a lane of its own."""
