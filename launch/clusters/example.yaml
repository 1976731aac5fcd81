# A cluster profile: copy it, fill it in, and pass it as CLUSTER=my-cluster.yaml. docs/clusters.md lists every key.
account: my-project
partition: gpu
nodes: 2
gpus_per_node: 8
cpus_per_node: 64
time: "24:00:00"
setup: # shell lines that start every job
  - export NCCL_DEBUG=WARN
# To run every task in a container, use one of these.
# wrapper: apptainer exec --nv image.sif
# srun_options: {container-image: image.sqsh, container-mounts: "/home:/home"}

# What differs for evaluation and analysis, which take one node unless told otherwise.
evaluate: {time: "4:00:00"}
# What differs for packing data and writing reports, which take one node and no GPU.
cpu: {partition: cpu, cpus_per_node: 8, time: "4:00:00"}
