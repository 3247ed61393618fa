"""Loading a model's inputs from files."""

import numpy as np
import pytest
from onnx import numpy_helper

from opscope.adapters.onnx.model_inputs import load_input_batches
from opscope.errors import UsageError


@pytest.mark.parametrize("file_name", ["input.pb", "input.npy"])
def test_an_input_file_is_rejected_if_the_model_has_no_inputs(tmp_path, file_name):
    array = np.ones(2, np.float32)
    (tmp_path / "input.pb").write_bytes(numpy_helper.from_array(array).SerializeToString())
    np.save(tmp_path / "input.npy", array)
    with pytest.raises(UsageError, match="the model takes no inputs"):
        load_input_batches([], tmp_path / file_name, None, 0)
