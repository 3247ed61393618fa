"""MindSpore's dumps, graph files, summaries and dump configs, and Ascend's binary dump files."""
