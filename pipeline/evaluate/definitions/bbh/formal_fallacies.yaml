include: ../bbh_template
task: bbh_mc_formal_fallacies
dataset_name: formal_fallacies
doc_to_choice: ["valid", "invalid"]
