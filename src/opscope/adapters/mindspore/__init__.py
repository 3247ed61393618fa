"""The adapter for MindSpore. It records eager operators through a dispatch mode, and compiled graphs through
MindSpore's dump.
"""
