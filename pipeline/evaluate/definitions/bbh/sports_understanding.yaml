include: ../bbh_template
task: bbh_mc_sports_understanding
dataset_name: sports_understanding
doc_to_choice: ["yes", "no"]
