"""The lifecycle of a recording: of a program and its child processes, of a model file, or of one torch.compile
target.
"""
