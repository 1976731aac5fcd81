include: ../bbh_template
task: bbh_mc_reasoning_about_colored_objects
dataset_name: reasoning_about_colored_objects
