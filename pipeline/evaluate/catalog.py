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

# The harness's own definitions, under lm_eval/tasks. Naming them spares indexing its thousands of files.
HARNESS_FILES = {
    "sciq": "sciq/sciq.yaml",
    "arc_easy": "arc/arc_easy.yaml",
    "piqa": "piqa/piqa.yaml",
    "arc_challenge": "arc/arc_challenge.yaml",
    "winogrande": "winogrande/default.yaml",
    "openbookqa": "openbookqa/openbookqa.yaml",
    "hellaswag": "hellaswag/hellaswag.yaml",
    "commonsense_qa": "commonsense_qa/default.yaml",
}

# What every row must fill. A template would print a null as "None", and the item would be scored like that.
COLUMNS = {
    "sciq": ("support", "question", "distractor1", "distractor2", "distractor3", "correct_answer"),
    "arc_easy": ("question", "choices", "answerKey"),
    "piqa": ("goal", "sol1", "sol2", "label"),
    "arc_challenge": ("question", "choices", "answerKey"),
    "winogrande": ("sentence", "option1", "option2", "answer"),
    "openbookqa": ("question_stem", "choices", "answerKey"),
    "hellaswag": ("activity_label", "ctx_a", "ctx_b", "endings", "label"),
    "commonsense_qa": ("question", "choices", "answerKey"),
    "proofwriter": ("theory", "question", "answer", "QDep"),
    "clutrr": ("story", "query", "target_text", "task_name"),
    "bbh": ("input", "target"),
}
