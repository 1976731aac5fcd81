"""What a device can do. Needs only torch."""

import ctypes
import platform
import resource
import sys
import time

import torch

# Dense bf16 TFLOP/s from the makers' data sheets. The first name found in the device's name applies.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
# Logits held at once. A CPU is fastest when they stay near its cache, a GPU when the products are large.
_LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**29}
_M_MMAP_THRESHOLD = -3


def peak_flops(device: torch.device, precision: str) -> float:
    """One rank's limit: the data sheet's where we know it, else the measured rate of a large product."""
    on_gpu = device.type == "cuda"
    if on_gpu and precision == "bf16":
        for name, tflops in PEAK_TFLOPS.items():
            if name in torch.cuda.get_device_name(device):
                return tflops * 1e12
    size = 8192 if on_gpu else 768
    matrix = torch.ones(size, size, device=device, dtype=torch.bfloat16 if on_gpu and precision == "bf16" else None)
    seconds = []
    for _ in range(5 if on_gpu else 30):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def peak_memory(device: torch.device) -> int:
    """The most bytes that this rank has held."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def chunk_rows(vocab_size: int, device: torch.device) -> int:
    """How many positions to compute logits for at once."""
    return max(_LOGITS_AT_ONCE.get(device.type, 2**24) // vocab_size // 128, 2) * 128


def expect_changing_shapes() -> None:
    """On an H100, attention would otherwise go to cuDNN, which spends tens of milliseconds planning each new shape."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def return_freed_memory(device: torch.device) -> None:
    """On a CPU, glibc keeps what recomputation frees in holes too small to use again. This costs some page faults."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**18)
