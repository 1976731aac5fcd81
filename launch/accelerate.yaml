# Stands in for the user's own accelerate defaults. Each worker builds its DeepSpeed config from the training config,
# and applies bf16 autocast itself.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_multinode_launcher: standard # the default, pdsh, writes the environment and its tokens to a file
rdzv_backend: static
same_network: true
use_cpu: false
