"""Find the value of each weight after each step. A run annotates a weight only when it changes."""

from collections import Counter, defaultdict
from collections.abc import Callable

import pyarrow as pa

from opscope.store.run_reader import Run
from opscope.store.schema import WEIGHT_ROLES

_WEIGHT_ANNOTATIONS_SQL = """
select m.step, m.name, v.storage, arg_max(m.value, (m.after, m.value)) as value
from marks m join "values" v on v.rank = m.rank and v.id = m.value
where m.rank = {} and m.role in {} and m.name is not null
group by all order by m.step, max(m.after), value
"""

_WeightValueIds = dict[tuple[str, int], int]
"""Maps a weight's name and storage id to its value id."""


def _assign_unique_weight_names(weights: _WeightValueIds) -> dict[str, int]:
    """Return the value ids by name, appending `~2`, `~3` and so on to duplicate names."""
    counts: Counter[str] = Counter()
    value_ids = {}
    for (name, _), value_id in sorted(weights.items(), key=lambda item: item[0][1]):
        counts[name] += 1
        value_ids[name if counts[name] == 1 else f"{name}~{counts[name]}"] = value_id
    return value_ids


def find_weight_value_ids_per_step(
    run: Run, rank: int, ops: pa.Table, is_selected: Callable[[str], bool]
) -> dict[int, dict[str, int]]:
    """Return, for each step, the value id of each weight whose name satisfies `is_selected`.

    `ops` must be sorted by step. If two models use the same weight name, the weights are distinguished by storage.
    """
    has_storage_ids = "dump" not in run.metadata and run.metadata.get("framework") != "mindspore"
    annotated_weights: dict[int, _WeightValueIds] = defaultdict(dict)
    for annotation in run.query(_WEIGHT_ANNOTATIONS_SQL.format(int(rank), WEIGHT_ROLES)).to_pylist():
        if is_selected(annotation["name"]):
            annotated_weights[annotation["step"]][
                annotation["name"], annotation["storage"] if has_storage_ids else 0
            ] = annotation["value"]
    steps = ops["step"].to_numpy()
    current_weights: _WeightValueIds = {}
    weights_by_step: dict[int, dict[str, int]] = {}
    for step in sorted({*annotated_weights, *steps.tolist()}):
        if step - 1 not in weights_by_step:
            current_weights = {}  # The weights may have changed in a step that was not recorded.
        updated_weights = annotated_weights[step]
        # A name that appears in a new storage replaces the old weight, unless this step still reads the old one.
        if moved_names := {name for name, storage in updated_weights if (name, storage) not in current_weights}:
            inputs = ops["inputs"][steps.searchsorted(step) : steps.searchsorted(step, "right")]
            read_value_ids = set(inputs.combine_chunks().flatten().to_pylist())
            current_weights = {
                key: value
                for key, value in current_weights.items()
                if key[0] not in moved_names or value in read_value_ids
            }
        current_weights |= updated_weights
        weights_by_step[step] = _assign_unique_weight_names(current_weights)
    return weights_by_step
