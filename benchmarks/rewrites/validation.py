"""Establish without opscope that a configuration's rewrites are harmless and that its fault changes the results."""

from typing import NamedTuple

import torch

from rewrites.programs import Configuration, Program

MIN_REWRITE_COUNT = 10
MAX_FLOAT64_DIFFERENCE = 1e-6
MIN_FAULT_EFFECT = 1e-3
MIN_FAULT_TO_ROUNDING_RATIO = 3
FLOAT64_DTYPES = (torch.float64, torch.float64)


class ValidatedConfiguration(NamedTuple):
    """`rounding_difference` is the healthy port's difference from the reference, and `fault_effect` is the faulty
    port's difference from the healthy port. Both are measured in the pair's precision.
    """

    configuration: Configuration
    rewrites: tuple[str, ...]
    rounding_difference: float
    fault_effect: float | None


def measure_difference(expected_results, actual_results):
    """Return the largest relative L2 difference between corresponding results, or NaN if any is NaN."""
    differences = [
        (actual.double() - expected.double()).norm() / expected.double().norm()
        for expected, actual in zip(expected_results, actual_results, strict=True)
    ]
    return torch.stack(differences).max().item()


def _run_healthy_pair(configuration, dtypes):
    healthy = configuration._replace(fault=None)
    return Program(healthy, False, dtypes[0], dtypes[0]).run(), Program(healthy, True, *dtypes).run()


def validate_configuration(configuration, dtypes):
    """Return None if `configuration` applies too few rewrites, or if its fault is unreachable or too small.

    Raise AssertionError if the healthy port differs from the reference in float64, which is a bug in a rewrite.
    """
    suspect = Program(configuration, True, *dtypes)
    suspect_results = suspect.run()
    rewrites = tuple(sorted(suspect.variant.applied_rewrites))
    if len(rewrites) < MIN_REWRITE_COUNT or (configuration.fault and not suspect.variant.applied_faults):
        return None
    float64_reference_results, float64_port_results = _run_healthy_pair(configuration, FLOAT64_DTYPES)
    float64_difference = measure_difference(float64_reference_results, float64_port_results)
    if not float64_difference <= MAX_FLOAT64_DIFFERENCE:
        raise AssertionError(
            f"the healthy {configuration.architecture.name} port differs by {float64_difference:.3g} in float64 "
            f"(mode={configuration.mode}, seed={configuration.seed}, rewrites={rewrites})"
        )
    reference_results, port_results = _run_healthy_pair(configuration, dtypes)
    rounding_difference, fault_effect = measure_difference(reference_results, port_results), None
    if configuration.fault:
        fault_effect = measure_difference(port_results, suspect_results)
        if not fault_effect > max(MIN_FAULT_EFFECT, MIN_FAULT_TO_ROUNDING_RATIO * rounding_difference):
            return None
        # In bfloat16, a negligible fault can still change how later values round.
        float64_suspect_results = Program(configuration, True, *FLOAT64_DTYPES).run()
        if not measure_difference(float64_port_results, float64_suspect_results) > MIN_FAULT_EFFECT:
            return None
    return ValidatedConfiguration(configuration, rewrites, rounding_difference, fault_effect)
