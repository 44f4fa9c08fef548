"""First looks at a model: its tokens, predictions, loss, attention and direct attribution."""
