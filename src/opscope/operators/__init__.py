"""Framework-independent facts about operators: their canonical names, kinds and equivalent forms."""
