"""Which GPUs cannot run an evaluator that renders by ray tracing."""

import re

# NVIDIA's compute GPUs, and the generations before RTX. nvidia-smi does not tell, and an unknown name may have them.
_WITHOUT_RT_CORES = re.compile(
    r"\b(A30|A[18]00|G?H(20|[128]00)|G?B[123]00|G?V100S?|P(4|40|100)|K80|GTX|TITAN (V|Xp?))\b"
)


def lacks_rt_cores(gpu_name: str) -> bool:
    return bool(_WITHOUT_RT_CORES.search(gpu_name))
