"""Pairs of small programs for `compare`. The expected results are model-labelled.

A case takes `is_suspect` (False for the reference) and a dtype. It does its setup and returns the function to record. A
fault names its culprit with `# culprit` comments (any marked line is accepted) or with keywords, which are regular
expressions for the culprit's `module`, `type`, `name`, `phase`, `step` and `cause`. `dtypes` lists the (reference,
suspect) dtypes to test.
"""
