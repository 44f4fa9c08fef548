"""Published heads and figures for GPT-2 small. None of them was measured by us.

Wang et al., "Interpretability in the Wild" (arXiv 2211.00593); Hanna et al., "How does GPT-2
compute greater-than?" (arXiv 2305.00586); Mueller et al., "MIB" (arXiv 2504.13151), and its shared
task (arXiv 2511.18409).
"""

MODEL = "openai-community/gpt2"
# The SHA-256 of that model's weights, as a manifest has it.
WEIGHTS = "ef0ae39cf285eded1c098ecdf5156838dc501eae55ae229643929e653cc9fdd4"

Head = tuple[int, int]
ROLES: dict[str, tuple[Head, ...]] = {
    "name mover": ((9, 9), (10, 0), (9, 6)),
    "backup name mover": ((10, 10), (10, 6), (10, 2), (10, 1), (11, 2), (9, 7), (9, 0), (11, 9)),
    "negative mover": ((10, 7), (11, 10)),
    "S-inhibition": ((7, 3), (7, 9), (8, 6), (8, 10)),
    "induction": ((5, 5), (5, 8), (5, 9), (6, 9)),
    "duplicate token": ((0, 1), (0, 10), (3, 0)),
    "previous token": ((2, 2), (4, 11)),
}
# Where the heads of each role write.
POSITIONS = dict.fromkeys(ROLES, "END") | {"induction": "S2", "duplicate token": "S2"}
POSITIONS["previous token"] = "S1+1"

LOGIT_DIFF, PREFERS_IO, PROBABILITY = "3.56", "99.3%", "49%"
ATTENTION = {"name mover": "0.59", "S-inhibition": "0.51"}
FAITHFULNESS, WITHOUT_NAME_MOVERS = "87%", "95%"

# CPR and CMD on MIB's own prompts, from second-hand summaries. For a mask, the shared task's best.
AREAS = {
    "random": ("0.25", "0.75"),
    "eap": ("1.20", "0.03"),
    "eap-ig": ("1.85", "0.03"),
    "mask, raise": ("2.43", "0.02"),
    "mask, match": ("0.97", "0.03"),
}

GREATER_THAN_HEADS = ((5, 1), (5, 5), (6, 9), (7, 10), (8, 8), (8, 11), (9, 1))
GREATER_THAN_MLPS = (8, 9, 10, 11)
# The probability difference. The last two are from the notebook of Hanna's EAP-IG code.
GREATER_THAN = {
    "whole model": "0.817",
    "published circuit": "0.727",
    "all but the published circuit": "-0.366",
    "top 200 by eap-ig": "0.745",
    "top 200 by eap": "0.656",
}
