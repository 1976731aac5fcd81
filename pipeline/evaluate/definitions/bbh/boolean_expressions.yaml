include: ../bbh_template
task: bbh_mc_boolean_expressions
dataset_name: boolean_expressions
doc_to_choice: ["True", "False"]
