# One copy of the model on each GPU. Set the number with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"  # the weights are loaded in the recipe's dtype, and the adapter stays in float32
num_machines: 1
num_processes: 2
