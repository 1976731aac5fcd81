"""The study's eleven tasks and how they are grouped."""

GROUPS = {
    "knowledge": ("sciq", "arc_easy", "piqa"),
    "reasoning": (
        "arc_challenge",
        "winogrande",
        "openbookqa",
        "hellaswag",
        "commonsense_qa",
        "proofwriter",
        "clutrr",
        "bbh",
    ),
}
TASKS = GROUPS["knowledge"] + GROUPS["reasoning"]
# The mean of all eleven is (3·Knowledge + 8·Reasoning)/11.
GROUPS["overall"] = TASKS

VALIDATION = "validation"

# The subtasks with lettered options, less the three that track shuffled objects.
BBH_DEFAULT = (
    "date_understanding",
    "disambiguation_qa",
    "geometric_shapes",
    "hyperbaton",
    "logical_deduction_five_objects",
    "logical_deduction_seven_objects",
    "logical_deduction_three_objects",
    "movie_recommendation",
    "penguins_in_a_table",
    "reasoning_about_colored_objects",
    "ruin_names",
    "salient_translation_error_detection",
    "snarks",
    "temporal_sequences",
)
# The other four of BBH's 27 have free-form answers.
BBH_MULTIPLE_CHOICE = (
    *BBH_DEFAULT,
    "boolean_expressions",
    "causal_judgement",
    "formal_fallacies",
    "navigate",
    "sports_understanding",
    "tracking_shuffled_objects_five_objects",
    "tracking_shuffled_objects_seven_objects",
    "tracking_shuffled_objects_three_objects",
    "web_of_lies",
)

# What a task's `difficulty` measures.
DIFFICULTY = {"proofwriter": "depth", "clutrr": "length"}
