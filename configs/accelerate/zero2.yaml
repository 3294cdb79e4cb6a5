# Gradients and optimizer state are split over the GPUs.
# Precision, accumulation and clipping are tracetune's settings.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
mixed_precision: "no"
deepspeed_config:
  zero_stage: 2
  zero3_init_flag: false
  deepspeed_multinode_launcher: standard
