"""Ways in which results differ from those of scanlens 0.1.0.

A sweep that one of them applies to has it in its fingerprint, so its rows are never mixed with
rows from before. The texts are stored, and may not change.
"""

FIRST_TOKEN = "the first token stays out of other positions' means"
PROMPT_ONLY = "padding, answers and foils stay out of records and means"
WIDE_SCORES = "a decoder's attention scores and logits are float32"
