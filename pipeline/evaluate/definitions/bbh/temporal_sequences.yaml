include: ../bbh_template
task: bbh_mc_temporal_sequences
dataset_name: temporal_sequences
