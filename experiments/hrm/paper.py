"""Published figures, all for the released 27M HRM on Sudoku-Extreme. None of them is ours.

They are from "Dissecting Hierarchical Reasoning Models: A Mechanistic Study" (Rodrigues and Kang,
arXiv 2609.22197). Curves that it only draws are from the results that its authors published at
github.com/LeoRodrigues05/HRM. Changes are in points of cells right.
"""

LABEL = "Paper (released HRM)"

# Tables 1 and 2: parameters, cells right, puzzles solved, Hamming distance, violations.
FINAL = {
    "hrm": ("27M", 80.3, 45.4, 16.0, 29.7),
    "recurrent": ("27M", 81.4, 51.4, 15.1, 16.7),
    "universal": ("29M", 80.7, 48.4, 15.6, 19.1),
    "transformer": ("27M", 61.9, 0.2, 30.9, 61.3),
    "gru": ("27M", 49.6, 0.0, 40.8, 132.2),
}
CLEAN_STEPS = (0, 1, 2, 4, 8, 12, 15)
CLEAN = {
    "cell_accuracy": (66.9, 71.8, 75.1, 77.8, 79.5, 80.3, 80.3),
    "solved": (1.8, 5.8, 19.4, 32.4, 41.2, 44.2, 45.4),
    "violations": (73.6, 43.9, 37.3, 34.6, 31.3, 29.8, 29.7),
}
# A.3: cells right at each checkpoint.
UPDATES = (10416, 15624, 20832, 26040, 31248, 36456, 41664)
BY_UPDATE = {
    "transformer": (60.9, 61.9, 61.0, 61.0, 60.1, 60.8, 60.7),
    "gru": (48.0, 49.2, 49.4, 49.5, 49.5, 49.6, 49.6),
}

# fmt: off
ZERO_Z_H = (
    -7.8, -2.8, -4.6, -4.6, -6.0, -6.7, -7.4, -8.0,
    -8.7, -9.4, -10.9, -12.4, -14.5, -17.2, -20.9, -27.6,
)
MEAN_Z_H = (
    0.0, -10.1, -5.1, -6.3, -7.7, -8.4, -8.7, -9.0,
    -9.5, -10.0, -10.8, -11.9, -13.6, -15.2, -18.1, -39.6,
)
FREEZE_Z_H = (
    -9.1, -6.2, -3.9, -3.0, -2.0, -1.5, -1.0, -0.8,
    -0.4, -0.5, -0.4, -0.1, -0.2, 0.0, 0.0, 0.0,
)
# fmt: on
ZERO: dict[str, dict[int | str, float]] = {
    "z_H": {**dict(enumerate(ZERO_Z_H)), "all": -20.5},
    "z_L": {14: -0.5, 15: -1.0, "all": -19.3},
}
# Table 3. Its last two rows are from 200 of the curve's 1,000 puzzles.
FREEZE = dict(enumerate(FREEZE_Z_H[:6])) | {8: -0.5, 12: -0.1}

# A.7: one pair, after 8 steps. The last is on other inputs.
PATCH = {"early": -53.1, "late": -61.7, "both": -65.4, "masked": -77.8}
PATCH_PAIR = {"recipient": 220, "donor": 111}
PATCH_BY_STEP = {1: -55.8, 8: -61.7, 15: -66.7}

# Table 4, Table 5 and A.9.
PROBE_STEPS = (0, 4, 8, 12, 15)
PROBES = {
    "digit": (98.5, 98.9, 99.0, 99.2, 99.0),
    "is given": (99.6, 95.5, 96.4, 96.5, 97.3),
    "row violation": (74.1, 88.0, 89.0, 88.8, 89.9),
    "column violation": (74.5, 87.7, 88.3, 88.9, 90.1),
    "box violation": (74.2, 86.9, 88.0, 88.6, 88.8),
    "correct": (71.1, 80.7, 83.2, 83.1, 83.5),
}
COSINES = {
    ("row violation", "column violation"): 0.67,
    ("row violation", "box violation"): 0.69,
    ("column violation", "box violation"): 0.73,
    ("row violation", "correct"): -0.55,
    ("column violation", "correct"): -0.59,
    ("box violation", "correct"): -0.55,
}
PROBE_PCA = {
    0: (79.0, 12.4, 8.6),
    4: (75.1, 13.5, 11.4),
    8: (73.8, 13.8, 12.4),
    12: (74.9, 14.9, 10.2),
    15: (76.9, 13.0, 10.1),
}

# Table 6, as printed: the change, and the p-value.
DIRECTIONS = {
    "row violation": (-0.09, 0.408),
    "column violation": (-0.59, 0.004),
    "box violation": (-0.23, 0.365),
    "correct": (0.72, 0.209),
    "is given": (0.20, None),
}
RANDOM_DIRECTIONS = (-0.44, 0.07, 0.95)

# Table 7 and Figure 10: the change, and its deviation.
HIERARCHY = {
    "zero": (-19.3, None),
    "top": (-3.9, 16.1),
    "random": (-4.3, 15.6),
    "probe directions": (0.1, 9.3),
    "random directions": (0.6, 8.0),
}
# A.11: of 2,048 features. It leaves out the third bin, which holds the remaining 22.
FIRING = (704, 1095, 22, 65, 124, 38)
# Table 8: each feature's best and next correlation.
# fmt: off
SPECIALISED = (
    ("box violation", 0.41, 0.40), ("is given", 0.39, 0.33), ("is given", 0.39, 0.21),
    ("correct", -0.37, 0.34), ("is given", 0.35, 0.31), ("is given", -0.35, 0.33),
    ("correct", 0.33, 0.26), ("correct", 0.33, 0.32), ("box violation", 0.32, 0.32),
    ("correct", -0.32, 0.28), ("is given", -0.32, 0.23), ("is given", -0.31, 0.26),
    ("correct", -0.31, 0.31), ("is given", -0.31, 0.28),
)
# fmt: on
