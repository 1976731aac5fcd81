include: ../bbh_template
task: bbh_mc_ruin_names
dataset_name: ruin_names
