"""Finding a host's GPUs, and what renders and computes on each."""

import pytest

from jobs.errors import Unhealthy
from jobs.processes import hardware, renderers
from jobs.site import gpu_checks
from tests.support.stand_in_gpus import H100

WITH_MIG = """GPU 0: NVIDIA A100-SXM4-80GB (UUID: GPU-00aa)
GPU 1: NVIDIA A100-SXM4-80GB (UUID: GPU-11aa)
  MIG 3g.40gb     Device  0: (UUID: MIG-c6d4f1ef)
  MIG 1c.1g.10gb+me Device  1: (UUID: MIG-cba663e8)
"""


def test_gpus_are_read_from_nvidia_smi_less_the_hidden(gpus, monkeypatch):
    gpus.install(H100, "[N/A]", name="NVIDIA H100, PCIe")
    gpus.egl_has(1, None, 0)
    found = hardware.find_gpus()
    assert [tuple(each.values()) for each in found] == [
        (0, "NVIDIA H100, PCIe", H100, 2),
        (1, "NVIDIA H100, PCIe", 0, 0),
    ]
    given = {"CUDA_VISIBLE_DEVICES": "1", "MUJOCO_EGL_DEVICE_ID": "0", "ROLLYARD_GPUS": "1"}
    assert hardware.environment_for(found[1:]).items() >= given.items()
    for visible, expected in (("1", [1]), ("GPU-00", [0]), ("", []), ("-1", []), ("NoDevFiles", [])):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert [each["index"] for each in hardware.list_gpus()] == expected
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(hardware.GpusUnknown, match="is 7, and nvidia-smi lists no such GPU"):
        hardware.list_gpus()


def test_each_mig_instance_is_a_gpu_of_its_own(gpus, monkeypatch):
    gpus.install(81920, 81920, listed=WITH_MIG, name="A100")
    gpus.egl_has(0, 1)
    listed = [(hardware.cuda_id(each), each["megabytes"], each["egl"]) for each in hardware.find_gpus()]
    assert listed == [("0", 81920, 0), ("MIG-c6d4f1ef", 38000, None), ("MIG-cba663e8", 9500, None)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-c6d4f1ef")
    (instance,) = hardware.find_gpus()
    assert instance["name"] == "A100 MIG 3g.40gb"
    assert hardware.environment_for([instance])["CUDA_VISIBLE_DEVICES"] == "MIG-c6d4f1ef"


def test_a_gpu_whose_egl_device_fails_renders_in_software_and_doctor_says_so(gpus):
    gpus.install(H100, H100, H100)
    gpus.egl_has(None, 0)  # Mesa's real device, and one that does not exist
    with pytest.raises(Unhealthy) as refusal:
        gpu_checks.check_rendering()
    failing, absent = str(refusal.value).splitlines()
    assert failing.startswith("GPU 0: MuJoCo draws with egl, on llvmpipe") and "between 0 and 0" in failing
    assert absent.startswith("GPU 1, 2: MuJoCo draws with egl, on llvmpipe") and "libnvidia-gl" in absent


def test_doctor_computes_on_each_gpu_in_both_frameworks_and_names_the_remedy(gpus):
    gpus.install(H100)
    with pytest.raises(Unhealthy) as refusal:
        gpu_checks.check_computing()
    jax, torch = str(refusal.value).splitlines()
    assert jax.startswith("GPU 0: JAX") and "requirements-cuda.txt" in jax
    assert torch.startswith("GPU 0: torch") and "sees none" in torch


def test_doctor_names_a_driver_that_does_not_answer(gpus):
    (gpus.folder / "nvidia-smi").write_text("#!/bin/sh\necho 'Driver/library version mismatch'; exit 18")
    with pytest.raises(Unhealthy, match=r"version mismatch\n.*reboot"):
        gpu_checks.check_computing()


def test_builds_of_one_renderer_have_one_name():
    names = ["llvmpipe (LLVM 15.0.6, 256 bits)", "NVIDIA H100 80GB HBM3/PCIe/SSE2"]
    assert [(renderers.short_name(each), renderers.is_software(each)) for each in names] == [
        ("llvmpipe", True),
        ("NVIDIA H100 80GB HBM3", False),
    ]
