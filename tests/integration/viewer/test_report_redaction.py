"""An HTML report or a notebook's output does not disclose integer inputs, and still shows the finding."""

import json
import re

import numpy as np
import pytest
import torch
from support.browser import launch_chromium, needs_chromium, open_page, press_keys
from support.run_helpers import inject_kernel_fault

import opscope
from opscope.report.integer_input_redaction import (
    TextRedactor,
    may_contain_integer_tensors,
    redact_source_integer_literals,
)

TOKENS, OTHER_TOKENS = [31337, 27183, 41421], [17321, 22361, 26458]
VOCABULARY_SIZE = 50257
WEIGHT = torch.randn(VOCABULARY_SIZE, 8, generator=torch.Generator().manual_seed(1))


def decode_tokens(run_path, function, tokens, **options):
    with opscope.record(run_path, manual_steps=True, **options) as recording:
        for token in tokens:
            function(torch.tensor([token])).sum().item()
            recording.step()
    return run_path


def embed_tokens(ids):
    return torch.nn.functional.embedding(ids, WEIGHT)


NAN_PROGRAMS = {
    "embedding": lambda ids: embed_tokens(ids).sqrt(),
    "integer_input": lambda ids: torch.acos(ids),
    "cast": lambda ids: (-ids.float()).log(),
    "scaled": lambda ids: (ids / -1000).log(),
    "scalar_argument": lambda ids: torch.zeros(2).div(0).add(ids.item()),
    "overflow": lambda ids: ids.float().exp(),
    "source_line": lambda ids: torch.acos(torch.tensor([31337, 27183])),
}


def get_embedded_responses(result, path):
    opscope.write_html(result, path)
    return json.loads(re.search(r'id="responses"[^>]*>(.*?)</script>', path.read_text(), re.DOTALL)[1])


def assert_nothing_is_recoverable(result, tmp_path):
    """Search for each token, for its multiples of powers of ten, and for what identifies it by brute force."""
    run = getattr(result, "suspect", None) or result.run
    hashes = run.query("select hash from tensors where hash > 0")["hash"].to_pylist()
    documents = [json.dumps(get_embedded_responses(result, tmp_path / "report.html"), ensure_ascii=False)]
    documents += result._repr_mimebundle_().values()
    tokens = np.array(TOKENS + OTHER_TOKENS)
    rows = WEIGHT[tokens].numpy()
    ratios = np.abs(tokens[:3] - tokens[3:]) / tokens[:3]
    secrets = np.abs([*tokens, *tokens / 1000, *ratios, *rows.min(1), *rows.max(1), *rows.mean(1), *rows.std(1)])
    for document in documents:
        document = re.sub(r'<[^>]*>|\S*pytest-\S*|"line": \d+|\.py:\d+', " ", document)
        literals = re.findall(r"\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?", document)
        numbers = np.array([float(literal.replace(",", "")) for literal in literals])
        assert not numbers[np.isclose(numbers[:, None], secrets, rtol=1e-4, atol=0).any(1)].tolist()
        assert not {str(value) for value in hashes} & set(literals)


@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize("name", NAN_PROGRAMS)
def test_a_nan_report_discloses_no_token(out, tmp_path, name, tensors):
    result = opscope.find_nan(decode_tokens(out, NAN_PROGRAMS[name], TOKENS, tensors=tensors))
    assert result.origin
    assert_nothing_is_recoverable(result, tmp_path)


@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize(
    ("reference_tokens", "suspect_tokens"),
    [(TOKENS, OTHER_TOKENS), ([TOKENS * 9], [[*TOKENS * 8, *OTHER_TOKENS]])],
    ids=["tokens", "prompt"],
)
def test_a_comparison_discloses_no_token(tmp_path, reference_tokens, suspect_tokens, tensors):
    reference = decode_tokens(tmp_path / "reference", embed_tokens, reference_tokens, tensors=tensors)
    suspect = decode_tokens(tmp_path / "suspect", embed_tokens, suspect_tokens, tensors=tensors)
    assert_nothing_is_recoverable(opscope.compare(reference, suspect), tmp_path)


def test_a_python_integer_in_an_argument_is_withheld(tmp_path):
    for name, token in (("reference", TOKENS[0]), ("suspect", OTHER_TOKENS[0])):
        with opscope.record(tmp_path / name):
            WEIGHT[token].sum().item()
    result = opscope.compare(tmp_path / "reference", tmp_path / "suspect")
    assert str(TOKENS[0]) in result.reason
    documents = json.dumps([get_embedded_responses(result, tmp_path / "report.html"), result._repr_mimebundle_()])
    assert str(TOKENS[0]) not in documents and str(OTHER_TOKENS[0]) not in documents


@pytest.mark.parametrize("option", ["tensors", "check"])
def test_a_check_report_discloses_no_token(out, tmp_path, option):
    with inject_kernel_fault("tanh", lambda result: result.add_(0.5)):
        decode_tokens(out, lambda ids: embed_tokens(ids).tanh() * ids, TOKENS, **{option: True})
        result = opscope.check(out)
    assert result.culprit.type == "aten.tanh"
    assert_nothing_is_recoverable(result, tmp_path)


def test_the_reported_bounds_of_an_embedding_match_thousands_of_tokens(out, tmp_path):
    result = opscope.find_nan(decode_tokens(out, NAN_PROGRAMS["embedding"], TOKENS))
    statistics = get_embedded_responses(result, tmp_path / "report.html")["answer?"]["tensors"][0]["stats"]
    is_within_bounds = (WEIGHT.amin(1) >= statistics["min"]) & (WEIGHT.amax(1) <= statistics["max"])
    assert is_within_bounds[TOKENS[0]] and is_within_bounds.sum() > 1000


def test_a_run_without_integers_keeps_its_statistics(out, tmp_path):
    x = torch.tensor([-1.25, 3.5])
    with opscope.record(out):
        x.sqrt().tolist()
    response = get_embedded_responses(opscope.find_nan(out), tmp_path / "report.html")["answer?"]
    assert response["tensors"][0]["stats"]["mean"] == 1.125
    assert "from -1.25 to 3.5" in dict(response["rows"])["Cause"]


@pytest.mark.parametrize(
    "text",
    [
        "1,204 operators and 2,345 tensors in steps 0-12,14 on 16 ranks",
        "It was last written by aten.add_ (operator 12345) at train.py:120, in layers.12.mlp and 0.weight.",
        "The result has the shape [64, 128], and [64, 256] in the reference: float16[64, 128], 31 NaN, 12 +Inf.",
        "0/0: the divisor rounds to 0 below 3e-8. Overflow of float16, whose largest value is 65504.",
        "A different argument: dim is 1, and 2 in the reference; other is 0.125, and 0.25 in the reference.",
        "A different hyperparameter: learning rate * weight decay is 2.5e-05, and 1.25e-05 in the reference.",
        "A different hyperparameter: beta2 is 0.95, and 0.999 in the reference.",
        "Overflow of float8_e4m3fn, whose largest value is 448.",
        "An input outside -1 to 1. log1p of a number below -1. atanh is infinite at -1, and the input reaches it.",
        "The result has 15 NaN or Inf, and 12 in the reference; 24 occurrences",
        "It is one of 14 in 12.3: 12 aten.mul, 2 aten.add.",
        "The reference has 16 ranks, and the suspect 32. It runs only on ranks 3, 12, 14 and 10 more.",
        "36 operators could not be rerun: aten.mm (24), aten.bmm (12) and 11 more types.",
        "only 12 of the 16 ranks were recorded. Inputs [0, 2] of this operator were not scanned.",
        "Compiled graphs: 12. Calls that were compared with an eager run: 36 forward and 24 backward.",
        "The runs make 12 and 14 compiled calls and backward passes. Rounding alone changes 12 of the outputs",
        "Only the selected steps were compared: 0-12,14. The mapping had 12 differences ignored.",
        "12 parameters differ from the start. 12 compiled regions or opaque kernels were examined.",
    ],
)
def test_structural_numbers_are_kept(text):
    assert TextRedactor(True, ["dim", "other"]).redact_numbers_in_text(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "The result is 31337, and 31337 in the reference.",
        "An input differs in 1 of 64 elements: at [3] it is 31337, and 31337 in the reference.",
        "An input outside -1 to 1: the input ranges from -31337 to 31337.",
        "Overflow of float16, whose largest value is 65504. The inputs reach -31337.",
        "Its sum of squares overflows float32: the input reaches 31337.",
        "A different argument: other is 31337, and 31337 in the reference.",
        "A different hyperparameter: beta is 0.8, and 0.9 in the reference. The result is 31337, and 31337 in",
        "unmeasured; worst at [3]: 31337 against 31337",
        "`max > 5` hit aten.add (operator 3), step 1, forward: max is 31337.",
        "Its last results grew (12, 31337), so the values are diverging",
    ],
)
@pytest.mark.parametrize("redacts_floats", [False, True])
def test_an_element_is_redacted_in_each_message(text, redacts_floats):
    assert "31337" not in TextRedactor(redacts_floats, ["other"]).redact_numbers_in_text(text)


def test_values_are_redacted_in_any_sentence():
    text = "index 50300 is out of range; at [0, 31337] it is 4.1421e+04, and -7 in the reference, off by 44.7%."
    expected = "index ~100000 is out of range; at [0, ~10000] it is ~100000, and ~-10 in the reference, off by 40%."
    assert TextRedactor(True).redact_numbers_in_text(text) == expected
    assert (
        TextRedactor(True).redact_numbers_in_text("It is 1.00314 times that of x.") == "It is ~1.003 times that of x."
    )
    assert redact_source_integer_literals("y = f(x[:, 0], 31337) + 1e-12") == "y = f(x[:, 0], …) + 1e-12"
    assert redact_source_integer_literals("ids = torch.tensor([[3, 1, 4]])") == "ids = torch.tensor([[…, …, …]])"


@needs_chromium
def test_a_redacted_report_shows_the_finding_in_a_browser(out, tmp_path):
    result = opscope.find_nan(decode_tokens(out, NAN_PROGRAMS["integer_input"], TOKENS))
    opscope.write_html(result, tmp_path / "report.html")
    with launch_chromium() as browser, open_page(browser, (tmp_path / "report.html").as_uri(), offline=True) as page:
        assert "NaN originated in aten.acos" in page.inner_text("h1")
        for expected in ("torch.acos(ids)", "int64[1] (withheld)", "1 NaN", "token ids"):
            assert expected in page.inner_text("main")
        press_keys(page, "c")
        assert f"operator {result.origin.id}" in page.inner_text("main")
        assert page.locator(".graph").count() and page.locator(".chart").count()


def test_step_numbers_and_counts_are_kept():
    text = "Only the suspect has 3 steps from 12 to 14. 37 further values differ in call 25: --steps 0-11"
    assert TextRedactor(redacts_floats=True).redact_numbers_in_text(text) == text


def test_a_generator_state_is_not_an_integer_input(out):
    with opscope.record(out):
        torch.randn(4).sum()
    assert not may_contain_integer_tensors([opscope.open_run(out)])
