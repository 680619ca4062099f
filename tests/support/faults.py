"""The values of the faulty sketch's knob, by index."""

FAULTS = [
    "declines",
    "build_raises",
    "build_crashes",
    "build_hangs",
    "build_eats_memory",
    "run_crashes",
    "run_exits",
    "run_hangs",
    "run_eats_memory",
    "run_forks",
    "wrong_values",
    "writes_nothing",
    "spoils_inputs",
]
