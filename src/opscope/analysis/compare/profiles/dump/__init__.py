"""Compare with a MindSpore run or another tool's dump, which may hold a whole training step or only parts of one.

Each value is matched to its nearest neighbor in the other run. A difference is a pair that should agree and does not,
and the culprit is the first operator after the last agreement.
"""
