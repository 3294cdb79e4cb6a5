# A copy of the model on each GPU. Precision, accumulation and clipping are tracetune's settings.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"
