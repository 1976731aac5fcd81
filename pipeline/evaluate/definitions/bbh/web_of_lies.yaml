include: ../bbh_template
task: bbh_mc_web_of_lies
dataset_name: web_of_lies
doc_to_choice: ["Yes", "No"]
