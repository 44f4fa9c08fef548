"""Four of the HRM studies, on a looped language model with prompts."""
