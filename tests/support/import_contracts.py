"""A contract type for import-linter, whose built-in `acyclic_siblings` checks packages instead of modules."""

from graphlib import CycleError, TopologicalSorter

from importlinter import Contract, ContractCheck, output


class AcyclicModulesContract(Contract):
    """Broken if a chain of imports leads from a module back to it. Deferred and `TYPE_CHECKING` imports count."""

    def check(self, graph, verbose):
        # A module that runs as `__main__` may import itself.
        imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
        try:
            TopologicalSorter(imports).prepare()
        except CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1][::-1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" -> ".join(check.metadata["cycle"]), bold=False)
