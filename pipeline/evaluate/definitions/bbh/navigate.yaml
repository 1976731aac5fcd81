include: ../bbh_template
task: bbh_mc_navigate
dataset_name: navigate
doc_to_choice: ["Yes", "No"]
