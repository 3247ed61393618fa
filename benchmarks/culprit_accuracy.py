"""Measure how often `compare` ranks an injected fault first and passes a healthy pair. Exits 1 if a target is
missed.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import transformers
from injection import onnx_faults, trials
from injection.faults import FAULTS
from injection.models import MODELS
from injection.variations import VARIATIONS
from rewrites.trials import generate_pairs

import opscope

ACCURACY_TARGETS = {"tensors": 0.95, "statistics": 0.9, "exports": 0.95}
MAX_INCONCLUSIVE_SHARE = 0.05


def run_model_trials(directory, model, seed, devices):
    for run_trials, names in ((trials.run_fault_trials, FAULTS), (trials.run_healthy_trials, VARIATIONS)):
        for name in names:
            yield from run_trials(directory, model, name, seed, devices)
    for dynamo in (False, True) if model in onnx_faults.EXPORTED_MODELS and set(devices) == {"cpu"} else ():
        yield from onnx_faults.run_export_trials(directory, model, dynamo, seed)


def measure_rewritten_programs(seed, pair_count):
    """Compare pairs of different programs, print the counts, and return whether the targets are met."""
    outcomes = Counter()
    for pair in generate_pairs(seed, pair_count):
        with tempfile.TemporaryDirectory() as directory:
            result = opscope.compare(*pair.record_runs(directory))
            outcome = "correct" if result.culprit and pair.is_culprit_correct(result) else result.verdict
        outcomes[pair.is_healthy, "passed" if outcome in ("identical", "rounding") else outcome] += 1
        if outcome not in (("identical", "rounding") if pair.is_healthy else ("correct",)):
            print(f"{outcome}: {pair.name}: {result!r}", flush=True)
    for (is_healthy, outcome), count in sorted(outcomes.items()):
        print(f"rewritten, {'healthy' if is_healthy else 'faulty':8} {outcome:13} {count:4} of {pair_count // 2:4}")
    is_accurate = outcomes[False, "correct"] >= ACCURACY_TARGETS["tensors"] * (pair_count // 2)
    return is_accurate and not (outcomes[True, "diverged"] or outcomes[False, "passed"])


def measure_injected_faults(models, seed, devices):
    """Compare each model with itself, print the accuracies, and return whether the targets are met."""
    correct_counts, total_counts, verdicts = Counter(), Counter(), Counter()
    for model in models:
        with tempfile.TemporaryDirectory() as directory:
            for trial in run_model_trials(Path(directory), model, seed, devices):
                total_counts[trial.precision, trial.method] += 1
                correct_counts[trial.precision, trial.method] += trial.is_correct
                is_healthy = trial.precision == "healthy"
                verdicts[is_healthy, trial.result.verdict] += 1
                if not trial.is_correct or trial.result.verdict == "inconclusive":
                    label = "undecided" if trial.is_correct else "wrong"
                    print(f"{label}: {trial.name}, {trial.precision}, {trial.method}: {trial.result!r}", flush=True)
    targets_met = []
    for (precision, method), count in sorted(total_counts.items()):
        accuracy, target = (
            correct_counts[precision, method] / count,
            1 if precision == "healthy" else ACCURACY_TARGETS[method],
        )
        targets_met.append(accuracy >= target)
        verdict = "met" if targets_met[-1] else "MISSED"
        figures = f"{correct_counts[precision, method]:4} of {count:4}  {accuracy:6.1%}"
        print(f"{precision:9} {method:11} {figures}  target {target:.0%}  {verdict}")
    healthy_count = sum(count for (is_healthy, _), count in verdicts.items() if is_healthy)
    targets_met.append(verdicts[True, "inconclusive"] <= MAX_INCONCLUSIVE_SHARE * healthy_count)
    figures = f"{verdicts[True, 'inconclusive']:4} of {healthy_count:4}"
    print(
        f"healthy, inconclusive {figures}  target {MAX_INCONCLUSIVE_SHARE:.0%}  "
        f"{'met' if targets_met[-1] else 'MISSED'}"
    )
    return all(targets_met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seed", type=int, default=0, help="selects the weights, the data and the locations of the faults"
    )
    parser.add_argument("--devices", nargs=2, default=trials.CPU_DEVICES, metavar=("REFERENCE", "SUSPECT"))
    parser.add_argument("--part", choices=("injection", "rewrites"), help="run only this part")
    parser.add_argument("--pairs", type=int, default=192, help="the number of pairs of rewritten programs")
    parser.add_argument("models", nargs="*", default=list(MODELS))
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    targets_met = []
    if arguments.part != "rewrites":
        targets_met.append(measure_injected_faults(arguments.models, arguments.seed, arguments.devices))
    if arguments.part != "injection":
        targets_met.append(measure_rewritten_programs(arguments.seed, arguments.pairs))
    return 0 if all(targets_met) else 1


if __name__ == "__main__":
    sys.exit(main())
