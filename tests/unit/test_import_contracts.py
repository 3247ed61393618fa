"""The import-linter contract that forbids cycles between modules."""

from grimp import ImportGraph
from support.import_contracts import AcyclicModulesContract


def test_a_cycle_is_reported_in_import_order():
    contract, graph = AcyclicModulesContract("acyclic", {}, {}), ImportGraph()
    graph.add_import(importer="a", imported="b")
    graph.add_import(importer="b", imported="c")
    assert contract.check(graph, verbose=False).kept
    graph.add_import(importer="c", imported="a")
    assert "abc" in "".join(contract.check(graph, verbose=False).metadata["cycle"][1:] * 2)
