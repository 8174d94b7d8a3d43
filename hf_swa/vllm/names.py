"""The names under which vLLM carries what is ours."""

PREFIX = "HfSwa"  # of the architectures that we register
KEY = "hf_swa_served"  # in the config
SCHEDULER = "hf_swa.vllm.scheduler.make_scheduler"
