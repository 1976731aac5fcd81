include: ../bbh_template
task: bbh_mc_causal_judgement
dataset_name: causal_judgement
doc_to_choice: ["Yes", "No"]
