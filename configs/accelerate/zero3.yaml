# The weights are split over the GPUs too, from the moment they load.
# Precision, accumulation and clipping are tracetune's settings.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
mixed_precision: "no"
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  deepspeed_multinode_launcher: standard
