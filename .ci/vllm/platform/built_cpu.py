"""The entry point that makes vLLM use the operators of compile.py, keep to loopback and report no usage."""

import os


def choose() -> str:
    settings = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update(settings | {"VLLM_CPU_OMP_THREADS_BIND": "nobind"} | dict(os.environ))
    return "built_cpu_platform.BuiltCpu"
