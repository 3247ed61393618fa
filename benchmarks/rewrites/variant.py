"""`Variant`: the seeded selection of the rewrites and the fault that a port applies."""

import random
from dataclasses import dataclass, field, replace

REWRITE_PROBABILITY = 0.6


@dataclass(frozen=True)
class Variant:
    """Each rewrite is drawn from `seed` and its name when a port asks for it, so the ports are the only list of
    rewrites. `applied_rewrites` and `applied_faults` collect those that an execution has reached.

    `fault_layer` is None for a fault in all layers. `layer` is None outside the model's layers.
    """

    seed: str
    is_training: bool
    fault_name: str | None = None
    fault_layer: int | None = None
    layer: int | None = None
    applied_rewrites: set[str] = field(default_factory=set)
    applied_faults: set[str] = field(default_factory=set)

    def select_layer(self, layer):
        return replace(self, layer=layer)

    def draw_flag(self, name):
        """Return a seeded boolean that does not count as a rewrite."""
        return random.Random(f"{self.seed} {name}").random() < REWRITE_PROBABILITY

    def uses(self, rewrite):
        is_used = self.draw_flag(rewrite)
        if is_used:
            self.applied_rewrites.add(rewrite)
        return is_used

    def uses_in_inference(self, rewrite):
        """Like `uses`, for a reparameterization that would change the optimizer's updates."""
        return not self.is_training and self.uses(rewrite)

    def choose_rewrite(self, *rewrites):
        """Return one of the mutually exclusive `rewrites`, or None for the reference's form."""
        rewrite = random.Random(f"{self.seed} {rewrites}").choice([None, *rewrites])
        if rewrite:
            self.applied_rewrites.add(rewrite)
        return rewrite

    def has_fault(self, name):
        is_active = name == self.fault_name and self.fault_layer in (None, self.layer)
        if is_active:
            self.applied_faults.add(name)
        return is_active
