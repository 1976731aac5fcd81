include: ../bbh_template
task: bbh_mc_geometric_shapes
dataset_name: geometric_shapes
