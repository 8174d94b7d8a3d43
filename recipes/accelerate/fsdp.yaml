# The weights sharded over the GPUs while training. Set the number with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: "no"  # the weights are loaded in the recipe's dtype, and the adapter stays in float32
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false  # the main process loads the model by itself to calibrate and evaluate
