include: ../bbh_template
task: bbh_mc_hyperbaton
dataset_name: hyperbaton
