"""Environment variables, Hypothesis profiles and fixtures for all tests."""

import gc
import os

# Set before importing PyTorch, whose idle threads would otherwise spin on the cores of other test processes.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import settings

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"  # A much larger timeout overflows in the client.

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("searching", max_examples=2000, deadline=None, database=None, derandomize=False)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def freeze_heap():
    """Freeze the heap, which holds every test's libraries, since the garbage collector and each new recording traverse
    it.
    """
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Otherwise extension modules report their objects as leaked.


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"
