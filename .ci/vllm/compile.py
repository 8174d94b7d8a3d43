"""`compile.py CSRC avx2|avx512` gives the installed vLLM the CPU operators of a text decoder.

vLLM's own build fetches oneDNN. Without it, vLLM multiplies matrices with PyTorch.
"""

import re
import runpy
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch.utils.cpp_extension import include_paths, library_paths

SOURCES = (
    "cpu_attn cpu_fused_moe torch_bindings activation block_table cpu_isa input_batch layernorm pos_encoding "
    "sampling_kernels topk_topp_exact utils"
).split()
EXTENSIONS = {"avx2": "avx2 fma f16c", "avx512": "avx2 fma f16c avx512f avx512vl avx512bw avx512dq"}
MACROS = "NDEBUG", "VLLM_CPU_EXTENSION", "VLLM_NUMA_DISABLED", "VLLM_STANDALONE_CPU_MRV2"
HEAD_WIDTHS = [32, 64, 128]  # each is another copy of the attention kernel


def main(csrc: Path, simd: str) -> None:
    def compiler(*arguments: str | Path) -> None:
        flags = [f"-m{name}" for name in EXTENSIONS[simd].split()] + [f"-D{name}" for name in MACROS]
        flags += [f"-I{path}" for path in (csrc, sysconfig.get_path("include"), *include_paths())]
        subprocess.run(["g++", "-std=gnu++20", "-O2", "-w", "-fPIC", "-fopenmp", *flags, *arguments], check=True)

    generator = runpy.run_path(str(csrc / "cpu/generate_cpu_attn_dispatch.py"))
    generator["HEAD_DIMS_32"][:], generator["HEAD_DIMS_16"][:], generator["ISA_FOR_32"][:] = HEAD_WIDTHS, [], ["VEC"]
    (csrc / "cpu/cpu_attn_dispatch_generated.h").write_text(generator["generate_header_file"]())
    (csrc / "cpu/absent.cpp").write_text(
        '#include <stdexcept>\nextern "C" void absent() { throw std::runtime_error("this operator was not built"); }'
    )
    sources = [csrc / f"cpu/{name}.cpp" for name in (*SOURCES, "absent", *["shm"] * (simd == "avx512"))]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda path: compiler("-c", path, "-o", path.with_suffix(".o")), sources))

    library, torch = Path(sysconfig.get_path("purelib"), "vllm/_C.abi3.so"), library_paths()[0]
    link = ["-shared", "-o", str(library), *(str(path.with_suffix(".o")) for path in sources)]
    link += [f"-L{torch}", f"-Wl,-rpath,{torch}", "-ltorch_cpu", "-lc10"]
    compiler(*link)
    # The bindings name every operator, so each that was left out becomes a name for `absent`.
    report = subprocess.run(["ldd", "-r", library], capture_output=True, text=True, check=True).stdout
    compiler(*link, *(f"-Wl,--defsym,{name}=absent" for name in re.findall(r"undefined symbol: (_Z\w+)", report)))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
