"""Tests of the stored form of a watchpoint hit."""

import json
import math

from opscope.store.hit_and_summary_events import Hit, read_hits


def test_the_stored_form_of_infinity_is_decoded(tmp_path):
    hit = Hit("growth > 10", "output", 0, measured={"growth": 1e308, "max": 1.5e308})
    (tmp_path / "events.jsonl").write_text(json.dumps({"hit": hit.as_json()}) + "\n")
    assert read_hits(tmp_path, 0)[0].measured == {"growth": math.inf, "max": 1.5e308}
