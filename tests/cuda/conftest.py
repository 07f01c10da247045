"""These tests run torch's own CUDA code on the stub runtime beside them: `make test-cuda`."""

import ctypes

import pytest

_process = ctypes.CDLL(None)
collect_ignore_glob = [] if hasattr(_process, "stub_is_freed") else ["*.py"]


class Stub:
    def count(self, name):
        return ctypes.c_long.in_dll(_process, f"stub_{name}").value

    def is_freed(self, address):
        return ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(("stub_is_freed", _process))(address)


@pytest.fixture
def stub():
    return Stub()


@pytest.fixture(params=[0, 1])
def device(request):
    import torch

    if request.param >= torch.cuda.device_count():
        pytest.skip("one device")
    return torch.device("cuda", request.param)


@pytest.fixture
def two_devices():
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("one device")
