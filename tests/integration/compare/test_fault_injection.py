"""A subset of the fault-injection benchmark: every kind of fault and of healthy variation, each on one model."""

import pytest
from injection import trials
from injection.faults import FAULTS
from injection.variations import VARIATIONS

FAULTS_OF_CONV_NETS = ("padding_mode", "eval_mode", "kernel_skips_last_column", "off_by_one")
FAULTS_OF_TRANSFORMERS = ("other_activation", "weight_transposed", "kernel_5_percent_too_large", "norm_epsilon")


@pytest.mark.parametrize("fault", FAULTS)
def test_an_injected_fault_is_the_first_culprit(tmp_path, fault):
    model = "resnet" if fault in FAULTS_OF_CONV_NETS else "llama" if fault in FAULTS_OF_TRANSFORMERS else "recurrent"
    trial_results = list(trials.run_fault_trials(tmp_path, model, fault, seed=0))
    assert trial_results
    assert [trial for trial in trial_results if not trial.is_correct] == []


@pytest.mark.parametrize(
    ("model", "variation"),
    [
        *(("convnext" if name == "channels_last" else "llama", name) for name in VARIATIONS),
        *((model, "bfloat16") for model in ("mixtral", "resnet", "convnext", "recurrent")),
    ],
)
def test_a_healthy_pair_has_no_culprit(tmp_path, model, variation):
    trial_results = list(trials.run_healthy_trials(tmp_path, model, variation, seed=0))
    assert trial_results
    assert [trial for trial in trial_results if not trial.is_correct] == []
    for coverage in (trial.result.coverage for trial in trial_results):
        assert coverage.compared + coverage.unverified > 0.85 * coverage.total
    assert model == "resnet" or all(trial.result.verdict != "inconclusive" for trial in trial_results)


def test_an_expert_with_different_tokens_is_not_matched_to_a_later_expert(tmp_path):
    """With this seed, two layers have an expert with the same token count, and all routing weights are similar."""
    assert [trial.is_correct for trial in trials.run_healthy_trials(tmp_path, "mixtral", "bfloat16", seed=11)] == [
        True,
        True,
    ]
