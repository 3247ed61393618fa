"""Scans on an accelerator. The device reduces each chunk of a tensor to a row of partial results, and the host merges
the rows into a scan record.
"""
