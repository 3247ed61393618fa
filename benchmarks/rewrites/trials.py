"""Generate pairs of programs, record them, and check the culprit that `compare` reports."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch

import opscope
from rewrites.architectures import ARCHITECTURES, TRAINING_MODES
from rewrites.culprit_markers import is_expected_culprit
from rewrites.faults import PlantedFault
from rewrites.precision import PRECISIONS
from rewrites.programs import Configuration, Program
from rewrites.validation import validate_configuration

PRECISION_CYCLE = ("float32", "bfloat16", "float32", "bfloat16_against_float32")
ATTEMPTS_PER_FAULT = 8
MAX_FAULT_DRAWS = 100


@contextmanager
def use_single_thread():
    """Make the rounding, and therefore the accepted draw, independent of the caller's thread count."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


class ProgramPair:
    """A reference and a port, determined by `seed` and `index`. Pairs with an odd `index` have a fault.

    The rewrites and the fault are drawn and validated on first use.
    """

    def __init__(self, seed, index):
        self.seed, self.index = seed, index
        self.is_healthy = index % 2 == 0
        cycle, architecture_index = divmod(index // 2, len(ARCHITECTURES))
        self.architecture = ARCHITECTURES[architecture_index]
        self.precision = PRECISION_CYCLE[cycle % len(PRECISION_CYCLE)]
        self.is_training = index // 2 % 3 == 2

    def _draw_configurations(self):
        generator = random.Random(f"{self.seed} {self.index}")
        modes = TRAINING_MODES if self.is_training else self.architecture.inference_modes
        kinds = [kind for kind in self.architecture.fault_kinds if not kind.modes or set(kind.modes) & set(modes)]
        for _ in range(MAX_FAULT_DRAWS):
            fault, allowed_modes = None, modes
            if not self.is_healthy:
                kind = generator.choice(kinds)
                layers = range(self.architecture.layer_count) if kind.is_per_layer else ()
                fault, allowed_modes = PlantedFault(kind, generator.choice([None, *layers])), kind.modes or modes
            # Retry the same fault, so that faults that require a particular rewrite are not underrepresented.
            for _ in range(ATTEMPTS_PER_FAULT):
                yield Configuration(
                    self.architecture, generator.choice(allowed_modes), generator.getrandbits(32), fault
                )

    @cached_property
    def validated(self):
        with use_single_thread():
            for configuration in self._draw_configurations():
                if validated := validate_configuration(configuration, PRECISIONS[self.precision]):
                    return validated
        raise RuntimeError(f"no valid configuration for seed={self.seed}, index={self.index}")

    @property
    def fault(self):
        return None if self.is_healthy else self.validated.configuration.fault

    @property
    def name(self):
        return (
            f"{self.seed}-{self.index} {self.architecture.name} {self.precision} {self.validated.configuration.mode} "
            f"[{', '.join(self.validated.rewrites)}] {self.fault or 'healthy'}"
        )

    def record_runs(self, directory):
        """Record both programs with tensors under `directory`. Return the reference's path and the suspect's."""
        configuration, (reference_dtype, suspect_dtype) = self.validated.configuration, PRECISIONS[self.precision]
        paths = Path(directory) / "reference", Path(directory) / "suspect"
        programs = (
            Program(configuration, False, reference_dtype, reference_dtype),
            Program(configuration, True, reference_dtype, suspect_dtype),
        )
        with use_single_thread():
            for path, program in zip(paths, programs, strict=True):
                program.run(opscope.record(path, tensors=True, overwrite=True))
        return paths

    def is_culprit_correct(self, result):
        """Return whether the first culprit of `result` identifies the fault. A healthy pair must have no culprit."""
        if self.is_healthy or result.culprit is None:
            return self.is_healthy and result.culprit is None
        return is_expected_culprit(self.fault, result.culprit, bool(result.culprits[0].in_reference))


def generate_pairs(seed, count) -> Iterator[ProgramPair]:
    """Yield `count` pairs. Every 96 cover each combination of health, architecture, precision and training."""
    return (ProgramPair(seed, index) for index in range(count))
